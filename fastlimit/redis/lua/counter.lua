-- The whole of most `allow` calls on a lone fixed window. It comes first, so that they pay for nothing below it.

local counted = tonumber(redis.call("GET", KEYS[1]))
if counted then
  if counted > ARGV[3] + 0 then return 0 end
  redis.call("INCRBY", KEYS[1], ARGV[4])
  return 1
end
