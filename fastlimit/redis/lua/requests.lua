-- One call: any number of requests to one limiter, answered in order. codec.py writes them and reads the answers.
--
-- KEYS has a key for each policy of each request. ARGV has the client's clock, the requests, and then the rules.

local ALLOW, HIT, PEEK, SETTLE = 0, 1, 2, 3

local requests, position = ARGV[2], 1
local rules, policy_count = {}, #ARGV - 2
for i = 1, policy_count do
  local algorithm, segments, limit, span_s, span_ns, span_part, rest = unpack(">BI2I8I8I4I8", ARGV[i + 2])
  local versions = string.sub(ARGV[i + 2], rest)
  local version, rate = unpack(VERSION, versions)
  local count, period = count_and_period(rate)
  rules[i] = {
    algorithm = algorithms[algorithm], leaks = algorithm == 1, segments = segments, limit = limit,
    span = join(span_s, span_ns), span_part = span_part, -- the time in which a bucket refills whole
    rate = rate, count = count, period = period, version = version, versions = versions,
    state = { key = 0, text = 0, rate = 0, shared = 0, conversions = 0, due = 0, amount = 0 }, -- sized at once
  }
end

local answers = {}

-- A request reads all of its values before it writes any. So one that cannot be read fails alone, and charges nothing.
-- An answer begins with the length of its error, and then has either that error or its result.
local function try_reading(read, ...)
  local ok, result = pcall(read, ...)
  local cause = ok and "" or string.sub(tostring(type(result) == "table" and result.err or result), 1, 255)
  answers[#answers + 1] = string.char(#cause) .. cause
  return ok, result
end

local function find_waits(first_key, max_delay_s, max_delay_ns)
  local allowed = true
  for i = 1, policy_count do
    local rule = rules[i]
    local state, cost = load(rule, KEYS[first_key + i]), rule.cost
    -- The client knows that a cost over the limit waits for ever.
    local wait = cost > rule.limit and 1 or cost > 0 and rule.algorithm.wait(rule, state, cost) or 0
    if rule.leaks and max_delay_s and roughly(state.due) / BILLION + 1 >= max_delay_s then
      local delay = state.due + (state.amount > 0 and 1 or 0)
      if less(join(max_delay_s, max_delay_ns), delay) and less(wait, delay) then wait = delay end
    end
    rule.wait, allowed = wait, allowed and wait == 0
  end
  return allowed
end

local function decide(verb, first_key)
  local max_delay_s, max_delay_ns
  if verb ~= ALLOW then max_delay_s, max_delay_ns, position = unpack(">I8I4", requests, position) end
  for i = 1, policy_count do rules[i].cost, position = unpack(">I8", requests, position) end
  local ok, allowed = try_reading(find_waits, first_key, max_delay_s, max_delay_ns)
  if not ok then return end
  for i = 1, policy_count do
    local rule = rules[i]
    local state, cost = rule.state, rule.cost
    local spends = verb ~= PEEK and cost > 0
    local charged = spends and allowed
    -- A refusal must not lift the lockout of a limiter with other numbers. It saves only a bucket that now takes
    -- longer to refill, which would otherwise expire while it still owes.
    if state.converted and (charged or spends and state.prolonged) then rule.algorithm.save_converted(rule, state) end
    if charged then rule.algorithm.charge(rule, state, cost) end
    if verb ~= ALLOW then
      local wait_s, wait_ns = split(rule.wait)
      local due_s, due_ns = split(state.due)
      local receipt = charged and rule.algorithm.receipt(rule, state, cost) or string.rep("\0", HEAD_SIZE)
      answers[#answers + 1] = pack(">I8I4I8I4I8c51", wait_s, wait_ns, due_s, due_ns, state.amount, receipt)
    end
  end
  if verb == ALLOW then answers[#answers + 1] = allowed and "\1" or "\0" end
end

local function load_corrected(first_key)
  for i = 1, policy_count do
    local rule = rules[i]
    if rule.corrected then load(rule, KEYS[first_key + i]) end
  end
end

local function settle(first_key)
  for i = 1, policy_count do
    local rule, billions, rest = rules[i], nil, nil
    billions, rest, rule.refund, rule.receipt, position = unpack(">I8I4I8c51", requests, position)
    rule.cost, rule.corrected = join(billions, rest), billions + rest + rule.refund > 0 and rule.limit > 0
  end
  if not try_reading(load_corrected, first_key) then return end
  for i = 1, policy_count do
    local rule = rules[i]
    local algorithm, state = rule.algorithm, rule.state
    local charged = rule.corrected and rule.refund == 0
    local receipt = rule.corrected and not charged and state.text ~= "" and load_receipt(rule, state, rule.receipt)
    if (charged or receipt) and state.converted then algorithm.save_converted(rule, state) end
    if charged then algorithm.charge(rule, state, rule.cost, true) end
    if receipt then algorithm.refund(rule, state, receipt, rule.refund) end
  end
end

for first_key = 0, #KEYS - 1, policy_count do
  local verb = string.byte(requests, position)
  position = position + 1
  if verb == SETTLE then settle(first_key) else decide(verb, first_key) end
end
answers[#answers + 1] = pack(">dd", now_s - client_s, now_ns - client_ns) -- how far the server's clock is ahead
return table.concat(answers)
