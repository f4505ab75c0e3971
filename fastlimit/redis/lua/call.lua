-- One call for one key. codec.py writes it and reads the reply, and docs/redis.md describes the stored values.
--
-- KEYS has a name for each rule, and then perhaps each rule's earlier name. ARGV has the header, the rules, and then
-- perhaps a seed for each rule, which is its earlier value.
--
-- A time is seconds and nanoseconds. Two times are compared by the sign of their difference, which is right even where
-- a double cannot hold its size.

local ALLOW = 0
local HIT = 1
local PEEK = 2
local CHARGE = 3 -- even past the limit
local REFUND = 4

local PAGE = 512 -- This many bytes of a value are read at first. Only a log can have more.
local PAGE_END = "511"
local STANDING = ">I8I8I8I8I8I8I8" -- what the reply has for each rule
local MAX_AMOUNT = 2199023255551 -- This is over twice the largest limit, so no refund brings it under one.
local FURTHEST = 13e9 -- Seconds from now. No real debt lasts so long, and a Decision can hold it.
local DAMAGED = "fastlimit cannot read a key's value, which is damaged or is not its own"

local call = redis.call
local pack = struct.pack
local unpack = struct.unpack
local format = string.format

local verb, rule_count, now_s, now_ns = unpack(">BI2dd", ARGV[1])
local time = call("TIME")
local manual_clock_ms = now_s >= 0 and time[1] * 1000 + time[2] / 1000 -- the server's time, if it is not the one used
if not manual_clock_ms then now_s, now_ns = time[1] + 0, time[2] * 1000 end

-- When a value that matters until this time may go, in Unix milliseconds. Numbers go to the server as text, since
-- servers differ in how they would write them.
local function deadline(s, ns)
  local ms = s * 1000 + ns / 1e6
  if manual_clock_ms then ms = manual_clock_ms + math.max(ms - now_s * 1000 - now_ns / 1e6, 3600000) end
  return format("%d", ms - ms % 1 + 2)
end

local bucket, window, log -- A limiter's script has only those that it needs.

-- Applies the rules from `index` on. Each algorithm reads its value, calls this for the next rule, and writes only
-- afterwards. So the decision is all or nothing, and a value that cannot be read fails the call before any charge.
-- Returns whether all rules fit (nil if the client is to fetch earlier values), and their standings.
local function apply(index, fits)
  if index > rule_count then return fits, "" end
  local key, rule, life = KEYS[index], ARGV[index + 1], nil
  local text = call("GETRANGE", key, "0", PAGE_END)
  local algorithm, may_have_earlier = string.byte(rule, 1, 2)
  if text == "" and may_have_earlier == 1 then
    local earlier = KEYS[rule_count + index]
    if not earlier or call("PTTL", earlier) ~= -2 then -- A seed must not bring back what a reset has just removed.
      local seed = #ARGV == 2 * rule_count + 1 and ARGV[rule_count + index + 1]
      if not seed then return nil, "" end
      if seed ~= "" then
        life, text = unpack(">d", seed), string.sub(seed, 9)
        if verb ~= PEEK then call("SET", key, text, "PX", format("%d", life)) end
      end
    end
  end
  return (algorithm == 3 and log or algorithm == 2 and window or bucket)(index, key, text, rule, fits, life)
end
