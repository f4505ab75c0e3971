-- The clock, and what every stored value begins with. docs/redis.md describes the format.
--
-- Times are nanoseconds from now, which keeps them plain numbers. A state is one key's standing under one policy,
-- which is called a rule here.

local FORMAT = 1
local HEAD, HEAD_SIZE = ">Bc6I5I4c16BI3I5I4I6", 51
local VERSION, VERSION_SIZE = ">c6c16BI8I4", 35
local PAGE_END = "511" -- the last byte that is read at first; only a log can be longer
local MAX_AMOUNT = 2 ^ 41 - 1 -- over twice the largest limit, so no refund brings a saturated count under one
local FURTHEST_DUE = 400 * 365 * 86400 -- seconds; past any real debt, and within what a Decision can hold

local algorithms = {} -- by their numbers in policies.py; a limiter's script has only those that it needs

local clock_is_manual, client_s, client_ns = unpack(">BI8I4", ARGV[1])
local server_time = call("TIME")
local now_s, now_ns = server_time[1] + 0, server_time[2] * 1000
local server_ms = now_s * 1000 + now_ns / 1e6
local shortest_life_ms = 0
if clock_is_manual == 1 then now_s, now_ns, shortest_life_ms = client_s, client_ns, 3600000 end

-- Servers differ in how they would write a number that was passed to them. Lua 5.4 refuses a fraction for %d.
local function digits(number)
  return string.format("%d", floor(number))
end

local function count_and_period(rate)
  local count, seconds, ns = unpack(">I8I4I4", rate)
  return count, join(seconds, ns)
end

local function check(condition)
  if not condition then error("it is damaged", 0) end
end

-- A state is `shared` (1) once a second process has used it. From then on its `conversions` are counted, since one
-- process cannot tell what another's did to its hits.
local function decode(text, state)
  local format, version, written_s, written_ns, due_s, due_ns
  if #text >= HEAD_SIZE then
    format, version, written_s, written_ns, state.rate, state.shared, state.conversions, due_s, due_ns, state.amount =
      unpack(HEAD, text)
  end
  if format ~= FORMAT then error("its format is not one that this release knows", 0) end
  check(due_s - now_s < FURTHEST_DUE)
  state.due = join(due_s - now_s, due_ns - now_ns)
  return version, written_s - now_s, written_ns - now_ns
end

local function encode(rule, state, due, amount)
  local s, ns = split(due + now_ns)
  return pack(HEAD, FORMAT, rule.version, now_s, now_ns, state.rate, state.shared, state.conversions, now_s + s, ns, amount)
end

-- When the key may go, in Unix milliseconds.
local function end_of_life(state)
  local life = roughly(state.due) / 1e6
  if life < shortest_life_ms then life = shortest_life_ms end
  if state.conversions > 0 then life = math.max(life, call("PTTL", state.key)) end -- for refunds to find
  return digits(server_ms + life + 2) -- which covers all rounding
end

local function save(rule, state)
  call("SET", state.key, encode(rule, state, state.due, state.amount), "PXAT", end_of_life(state))
end

-- Replays the updates that this process has made since the state was written, each at its own instant. Returns
-- whether any changed it, and whether this process wrote it. A rule's versions are listed newest first.
local function replay_updates(rule, state, version, written_s, written_ns, round_up)
  if version == rule.version then return false, true end
  if state.rate == rule.rate and #rule.versions == VERSION_SIZE then return false, false end
  local missed, written, own, changed = {}, join(written_s, written_ns), false, false
  for position = 1, #rule.versions, VERSION_SIZE do
    local id, rate, by_server, s, ns = unpack(VERSION, rule.versions, position)
    local began = by_server == 1 and join(s - now_s, ns - now_ns) or join(s - client_s, ns - client_ns)
    own = id == version
    if own or less(began, written) then break end
    missed[#missed + 1] = { rate = rate, began = began }
  end
  for i = #missed, 1, -1 do
    if missed[i].rate ~= state.rate then
      rule.algorithm.convert(rule, state, missed[i].rate, missed[i].began, round_up)
      state.rate, changed = missed[i].rate, true
    end
  end
  return changed, own
end

-- Converts the state to the rule's numbers, but writes nothing. Each load fills the same table, the rule's own.
local function load(rule, key)
  local state, text = rule.state, call("GETRANGE", key, "0", PAGE_END)
  local stored_due, written, changed, own = 0, 0, false, false
  state.key, state.text = key, text
  if text == "" then
    state.rate, state.shared, state.conversions, state.due, state.amount = rule.rate, 0, 0, 0, 0
  else
    local version, written_s, written_ns = decode(text, state)
    if state.rate ~= rule.rate then
      local count, period = count_and_period(state.rate)
      check(0 < count and count <= MAX_AMOUNT and less(0, period)) -- a division by zero would never end
      written = join(written_s, written_ns)
    end
    stored_due = state.due
    changed, own = replay_updates(rule, state, version, written_s, written_ns, true)
    if not own then state.shared = 1 end
  end
  state.converted = rule.algorithm.advance(rule, state, written) or changed
  if state.converted then
    state.conversions = state.conversions + state.shared
    state.prolonged = less(0, state.due) and less(stored_due, state.due)
  end
  return state
end

-- A receipt is a state that has taken one hit alone. It is nil if that hit can no longer be told from later ones.
local function load_receipt(rule, state, text)
  local receipt = {}
  local version, written_s, written_ns = decode(text, receipt)
  if receipt.conversions ~= state.conversions then return nil end
  local _, own = replay_updates(rule, receipt, version, written_s, written_ns, false)
  local never_updated = #rule.versions == VERSION_SIZE -- then a forked child can refund its parent's hit
  if (own or never_updated) and not less(receipt.due, 0) then return receipt end
end
