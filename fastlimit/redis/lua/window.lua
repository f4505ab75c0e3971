-- The fixed window, which ends at `due` and has counted `amount`; and what the log has in common with it.

local window = { save_converted = save }
algorithms[2] = window

-- How far into a period of Unix time an instant is.
local function phase(instant, period)
  if now_s < 4e9 and not (wide[period] or wide[instant]) then
    return (math.fmod(now_s * BILLION, period) + now_ns + instant) % period -- that product is an exact double
  end
  local _, remainder = divide(join(now_s, now_ns) + instant, period)
  return remainder
end

-- When a hit made at `instant` would return, were it the key's only one.
local function expiry(instant, period, segments)
  if segments == 0 then return instant + period end
  local elapsed = phase(instant, period)
  local segment = divide(muladd(elapsed, segments, 0), period)
  return instant + (period - elapsed) + divide(muladd(segment, period, segments - 1), segments)
end

-- The same for a hit made now, which never returns before an earlier one. A state keeps the rate of the longest
-- period that it has been charged under, so that a shorter one elsewhere cannot cut that period short.
local function extend(rule, state)
  rule.expiry = rule.expiry or expiry(0, rule.period, rule.segments)
  if less(state.due, rule.expiry) then state.due, state.rate = rule.expiry, rule.rate end
end

function window.convert(rule, state, rate, instant)
  local _, period = count_and_period(rate)
  local latest = expiry(instant, period, rule.segments)
  if less(latest, state.due) then state.due = latest end
end

function window.advance(_, state)
  if not less(0, state.due) then state.due, state.amount = 0, 0 end
end

function window.wait(rule, state, cost)
  return state.amount + cost > rule.limit and state.due or 0
end

local function opened_under_shorter_period(rule, state)
  local _, period = count_and_period(state.rate)
  return less(period, rule.period)
end

function window.charge(rule, state, cost)
  local amount = state.amount + roughly(cost)
  state.amount = amount < MAX_AMOUNT and amount or MAX_AMOUNT
  if state.due == 0 or state.rate ~= rule.rate and opened_under_shorter_period(rule, state) then
    extend(rule, state)
    save(rule, state)
  else
    call("SETRANGE", state.key, "0", encode(rule, state, state.due, state.amount)) -- its expiry stands
  end
end

function window.receipt(rule, state)
  return encode(rule, state, state.due, 0)
end

function window.refund(rule, state, receipt, cost)
  if state.due == 0 or state.due - receipt.due ~= 0 then return end
  state.amount = math.max(state.amount - cost, 0)
  save(rule, state)
end
