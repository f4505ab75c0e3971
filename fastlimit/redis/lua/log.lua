-- The sliding log, and the sliding window, which is a log whose hits share their segment's expiry.
--
-- Entries follow the head in order of expiry, each with the running total of all costs up to it. So any sum is one
-- subtraction, and most decisions read one entry. `passed` is the last entry known to have expired. The head's `due`
-- is the newest entry's expiry.

local log = { convert = window.convert, receipt = window.receipt }
algorithms[3] = log

local BOUNDS, ENTRIES_START = ">I4I4I7I4I7I4", HEAD_SIZE + 30 -- passed, newest, and the total of each
local ENTRY, ENTRY_SIZE = ">I5I4I7I4", 20
local SHORT = 20 -- entries that are sure to be read along with the head

local function entries(state, first, last)
  local start, stop = ENTRIES_START + (first - 1) * ENTRY_SIZE, ENTRIES_START + last * ENTRY_SIZE
  if start == stop or stop <= #state.text then return string.sub(state.text, start + 1, stop) end
  return call("GETRANGE", state.key, digits(start), digits(stop - 1))
end

-- Its expiry and its total.
local function entry(state, index)
  local text, start = state.text, ENTRIES_START + (index - 1) * ENTRY_SIZE
  if start + ENTRY_SIZE > #text then
    text, start = entries(state, index, index), 0
    check(#text == ENTRY_SIZE)
  end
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
  local held = state.total - state.passed_total
  state.amount = less(held, MAX_AMOUNT) and held or MAX_AMOUNT
end

-- Saves the log with `tail` in place of the entries from `first` on.
local function replace_tail(rule, state, first, tail)
  local key, passed, newest = state.key, state.passed, first - 1 + #tail / ENTRY_SIZE
  local whole = newest <= SHORT or passed * 2 > newest -- a long log drops expired entries once they are the most
  if whole then tail, passed, newest = entries(state, passed + 1, first - 1) .. tail, 0, newest - passed end
  local passed_billions, passed_rest = split(state.passed_total)
  local head = encode(rule, state, state.due, 0)
    .. pack(BOUNDS, passed, newest, passed_billions, passed_rest, split(state.total))
  if whole then
    call("SET", key, head .. tail, "PXAT", end_of_life(state))
  else
    call("SETRANGE", key, digits(ENTRIES_START + (first - 1) * ENTRY_SIZE), tail)
    call("SETRANGE", key, "0", head)
    call("PEXPIREAT", key, end_of_life(state))
  end
  state.text, state.passed, state.newest = head, passed, newest
  count_held(state)
end

function log.advance(_, state)
  if not less(0, state.due) then
    state.due, state.passed, state.newest, state.passed_total, state.total = 0, 0, 0, 0, 0
    return
  end
  check(#state.text >= ENTRIES_START)
  local passed, newest, passed_billions, passed_rest, billions, rest = unpack(BOUNDS, state.text, HEAD_SIZE + 1)
  state.passed, state.newest = passed, newest
  state.passed_total, state.total = join(passed_billions, passed_rest), join(billions, rest)
  check(passed < newest)
  -- Every search ends at the newest entry at the latest, so a sound one keeps later reads within the value.
  local newest_due, newest_total = entry(state, newest)
  check(less(0, newest_due) and newest_total - state.total == 0)
  if not less(0, (entry(state, passed + 1))) then
    state.passed = first_above(state, 0) - 1
    _, state.passed_total = entry(state, state.passed)
  end
  check(not less(state.total, state.passed_total))
  count_held(state)
end

-- Merges whatever would outlast `due` into one entry.
function log.save_converted(rule, state)
  local tail = state.due == 0 and "" or new_entry(state.due, state.total)
  replace_tail(rule, state, first_above(state, state.due - 1), tail)
end

function log.wait(rule, state, cost)
  if state.amount + cost <= rule.limit then return 0 end
  local due = entry(state, first_above(state, state.total + (cost - rule.limit - 1), true))
  check(less(0, due))
  return less(due, state.due) and due or state.due -- a conversion that is not saved has shortened only the head
end

function log.charge(rule, state, cost)
  local newest_due = state.due
  extend(rule, state)
  state.total = state.total + (less(cost, MAX_AMOUNT) and cost or MAX_AMOUNT)
  replace_tail(rule, state, state.newest + (state.due == newest_due and 0 or 1), new_entry(state.due, state.total))
end

function log.refund(rule, state, receipt, cost)
  local found = first_above(state, receipt.due - 1)
  if found > state.newest then return end
  local due, total = entry(state, found)
  if due - receipt.due ~= 0 then return end
  local total_before = found - 1 == state.passed and state.passed_total or select(2, entry(state, found - 1))
  cost = math.min(cost, roughly(total - total_before))
  if cost < 0 then return end -- only in a damaged log
  state.total = state.total - cost
  local tail = {}
  if state.total - total_before == 0 then -- nothing is left from here on: drop the empty entries at the end
    found = state.total - state.passed_total == 0 and state.passed + 1 or first_above(state, state.total - 1, true) + 1
    state.due = found > state.passed + 1 and entry(state, found - 1) or 0
  else
    local later = entries(state, found, state.newest)
    for start = 1, #later, ENTRY_SIZE do
      local seconds, ns, billions, rest = unpack(ENTRY, later, start)
      local borrowed, left = split(rest - cost)
      tail[#tail + 1] = pack(ENTRY, seconds, ns, billions + borrowed, left)
    end
  end
  replace_tail(rule, state, found, table.concat(tail))
end
