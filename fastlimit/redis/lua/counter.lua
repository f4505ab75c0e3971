-- The whole of most `allow` calls on a lone fixed window. It comes first, so that they pay for nothing below it.
--
-- After the rule, ARGV has the room, the cost, and the life of a new counter if that does not depend on the time.
-- After any error, such as from an ACL that lacks GET and INCRBY, the rest of the script decides.

local stored = redis.pcall("GET", KEYS[1])
local counted = tonumber(stored)
if counted then
  if counted > ARGV[3] + 0 then return 0 end
  if tonumber(redis.pcall("INCRBY", KEYS[1], ARGV[4])) then return 1 end
elseif not stored and ARGV[5] and redis.call("PTTL", KEYS[2]) == -2 then
  redis.call("SET", KEYS[1], ARGV[4], "PX", ARGV[5])
  return 1
end
