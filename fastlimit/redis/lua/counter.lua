-- The whole of most `allow` calls on a lone fixed window. It comes first, so that they pay for nothing below it.
--
-- After the rule, ARGV has the room, the cost, and the life of a new counter if that does not depend on the time.
-- The rest of the script decides if the key has a hold, and after any error, such as from an ACL that lacks MGET.

local stored = redis.pcall("MGET", KEYS[HOLDS], KEYS[HOLDS + 1])
if stored[1] == false then
  local counted = tonumber(stored[2])
  if counted then
    if counted > ARGV[3] + 0 then return 0 end
    if tonumber(redis.pcall("INCRBY", KEYS[HOLDS + 1], ARGV[4])) then return 1 end
  elseif ARGV[5] and not (KEYS[HOLDS + 2] and redis.call("PTTL", KEYS[HOLDS + 2]) ~= -2) then
    if redis.call("SET", KEYS[HOLDS + 1], ARGV[4], "PX", ARGV[5], "NX") then return 1 end
  end
end
