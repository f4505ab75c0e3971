-- The sliding log, and the sliding window, which is a log whose hits share their segment's expiry.
--
-- Entries follow the head in order of expiry, each with the running total of all costs up to it. So any sum is one
-- subtraction, and a decision reads only a few. `passed` is the last entry known to have expired, which is kept for
-- its total. The head's `due` is the newest entry's expiry.

local log = { convert = window.convert, mark = window.mark }

local BOUNDS, ENTRIES_START = ">I4I4", HEAD_SIZE + 8
local ENTRY, ENTRY_SIZE = ">I5I4I7I4", 20
local EMPTY_LOG = string.rep("\0", ENTRIES_START + ENTRY_SIZE)

local function entries(state, first, last)
  local start, stop = ENTRIES_START + first * ENTRY_SIZE, ENTRIES_START + (last + 1) * ENTRY_SIZE
  if stop <= #state.text then return string.sub(state.text, start + 1, stop) end
  return call("GETRANGE", state.key, digits(start), digits(stop - 1))
end

-- Its expiry and its total.
local function entry(state, index)
  local text, start = state.text, ENTRIES_START + index * ENTRY_SIZE
  if start + ENTRY_SIZE > #text then text, start = entries(state, index, index), 0 end
  local seconds, ns, billions, rest = unpack(ENTRY, text, start + 1)
  return join(seconds - now_s, ns - now_ns), join(billions, rest)
end

local function new_entry(due, total)
  local seconds, ns = split(due + now_ns)
  return pack(ENTRY, now_s + seconds, ns, split(total))
end

-- The first entry whose total, or else expiry, is above `bound`; or one past the newest. It gallops from the
-- oldest entry, which is nearly always the answer.
local function first_above(state, bound, by_total)
  local below, above, step = state.passed, state.newest + 1, 1
  while above - below > 1 do
    local probe = below + step < above and below + step or floor((below + above) / 2)
    local due, total = entry(state, probe)
    if less(bound, by_total and total or due) then above = probe else below, step = probe, step * 2 end
  end
  return above
end

local function count_held(state)
  local held = roughly(state.total - state.passed_total)
  state.amount = held < MAX_AMOUNT and held or MAX_AMOUNT
end

-- Saves the log with `tail` in place of the entries from `first` on.
local function replace_tail(rule, state, first, tail)
  local key, passed, newest = state.key, state.passed, first - 1 + #tail / ENTRY_SIZE
  count_held(state)
  local head = encode(rule, state, state.due, state.amount)
  if #state.text < PAGE or passed * 2 > newest then -- it is short, or mostly expired
    state.text = head .. pack(BOUNDS, 0, newest - passed) .. entries(state, passed, first - 1) .. tail
    state.passed, state.newest = 0, newest - passed
    call("SET", key, state.text, "PXAT", end_of_life(state))
  else
    call("SETRANGE", key, digits(ENTRIES_START + first * ENTRY_SIZE), tail)
    call("SETRANGE", key, "0", head .. pack(BOUNDS, passed, newest))
    call("PEXPIREAT", key, end_of_life(state))
    state.text, state.newest = call("GETRANGE", key, "0", "511"), newest
  end
end

function log.advance(_, state)
  if not less(0, state.due) then
    state.text, state.due, state.amount = EMPTY_LOG, 0, 0
    state.passed, state.newest, state.passed_total, state.total = 0, 0, 0, 0
    return
  end
  state.passed, state.newest = unpack(BOUNDS, state.text, HEAD_SIZE + 1)
  state.passed = first_above(state, 0) - 1
  _, state.passed_total = entry(state, state.passed)
  _, state.total = entry(state, state.newest)
  count_held(state)
end

-- Merges whatever would outlast `due` into one entry.
function log.save_converted(rule, state)
  local tail = state.due == 0 and "" or new_entry(state.due, state.total)
  replace_tail(rule, state, first_above(state, state.due - 1), tail)
end

function log.wait(rule, state, cost)
  if state.amount + cost <= rule.limit then return 0 end
  return (entry(state, first_above(state, state.total + (cost - rule.limit - 1), true)))
end

function log.charge(rule, state, cost)
  local newest_due = state.due
  extend(rule, state)
  state.total = state.total + (less(cost, MAX_AMOUNT) and cost or MAX_AMOUNT)
  replace_tail(rule, state, state.newest + (state.due == newest_due and 0 or 1), new_entry(state.due, state.total))
end

function log.refund(rule, state, mark, cost)
  local found = first_above(state, mark.due - 1)
  if found > state.newest then return end
  local due, total = entry(state, found)
  if due - mark.due ~= 0 then return end
  local _, total_before = entry(state, found - 1)
  cost = math.min(cost, roughly(total - total_before))
  state.total = state.total - cost
  local tail = {}
  if state.total - total_before == 0 then -- nothing is left from here on: drop the empty entries at the end
    found = state.total - state.passed_total == 0 and state.passed + 1 or first_above(state, state.total - 1, true) + 1
    state.due = found > state.passed + 1 and entry(state, found - 1) or 0
  else
    local later = entries(state, found, state.newest)
    for start = 1, #later, ENTRY_SIZE do
      local seconds, ns, billions, rest = unpack(ENTRY, later, start)
      tail[#tail + 1] = pack(ENTRY, seconds, ns, split(join(billions, rest) - cost))
    end
  end
  replace_tail(rule, state, found, table.concat(tail))
end
