-- Token and leaky buckets. A debt is kept as the time that pays it off: `due`, and `amount` / count of a nanosecond.

local bucket = { save_converted = save }
algorithms[0], algorithms[1] = bucket, bucket

local function price(rule, cost)
  return divide(muladd(cost, rule.period, 0), rule.count)
end

local function debt_with(rule, state, cost)
  local time, part = price(rule, cost)
  time, part = state.due + time, state.amount + part
  if part >= rule.count then return time + 1, part - rule.count end
  return time, part
end

-- A bucket owes at most 10^18 tokens, and at most 250 years' refill.
local function saturate(time, part, count, period)
  if less(time, 1e12) then return time, part end -- what 10^18 tokens take at the highest rate
  local longest, years = divide(muladd(1e18, period, 0), count), join(250 * 365 * 86400, 0)
  if less(years, longest) then longest = years end
  if less(time, longest) then return time, part end
  return longest, 0
end

-- The same debt of tokens at `instant`, paid at another rate from then on.
function bucket.convert(_, state, rate, instant, round_up)
  if less(state.due, instant) then return end
  local old_count, old_period = count_and_period(state.rate)
  local count, period = count_and_period(rate)
  local tokens, fraction = divide(muladd(state.due - instant, old_count, state.amount), old_period)
  fraction = divide(muladd(fraction, period, round_up and old_period - 1 or 0), old_period)
  local time, part = divide(muladd(tokens, period, fraction), count)
  time, state.amount = saturate(time, part, count, period)
  state.due = instant + time
end

-- Returns whether the state had to be converted from another process's rate. Since it was `written`, it has refilled
-- at the faster of the two. A refusal saves no faster rate, so its wait would not come true otherwise.
function bucket.advance(rule, state, written)
  local foreign = state.rate ~= rule.rate
  if foreign then
    local count, period = count_and_period(state.rate)
    local faster = less(muladd(count, rule.period, 0), muladd(rule.count, period, 0))
    bucket.convert(rule, state, rule.rate, faster and less(written, 0) and written or 0, true)
  end
  if less(state.due, 0) then state.due, state.amount = 0, 0 end
  state.rate = rule.rate
  return foreign
end

function bucket.wait(rule, state, cost)
  local time, part = debt_with(rule, state, cost)
  local wait = time - rule.span + (part > rule.span_part and 1 or 0)
  return less(wait, 0) and 0 or wait
end

function bucket.charge(rule, state, cost, past_limit)
  state.due, state.amount = debt_with(rule, state, cost)
  if past_limit then state.due, state.amount = saturate(state.due, state.amount, rule.count, rule.period) end
  save(rule, state)
end

function bucket.receipt(rule, state, cost)
  return encode(rule, state, price(rule, cost))
end

-- No more comes back than the hit alone would still owe.
function bucket.refund(rule, state, receipt, cost)
  if rule.leaks then return end
  local time, part = price(rule, cost)
  if less(receipt.due, time + (receipt.amount < part and 1 or 0)) then time, part = receipt.due, receipt.amount end
  state.due, state.amount = state.due - time, state.amount - part
  if state.amount < 0 then state.due, state.amount = state.due - 1, state.amount + rule.count end
  bucket.advance(rule, state)
  save(rule, state)
end
