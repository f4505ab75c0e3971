-- One call: any number of requests to one limiter, answered in order. era.py writes them and reads the answers.
--
-- KEYS has a key for each policy of each request. ARGV has the client's clock, the requests, and then the rules.

local ALLOW, HIT, PEEK, SETTLE = 0, 1, 2, 3

local requests, position = ARGV[2], 1
local rules, width = {}, #ARGV - 2
for i = 1, width do
  local routine, segments, limit, span_s, span_ns, span_part, rest = unpack(">BI2I8I8I4I8", ARGV[i + 2])
  local eras = string.sub(ARGV[i + 2], rest)
  local era, rate = unpack(ERA, eras)
  local count, period = count_and_period(rate)
  rules[i] = {
    routine = routines[routine], leaks = routine == 1, segments = segments, limit = limit,
    span = join(span_s, span_ns), span_part = span_part, -- the time in which a bucket refills whole
    rate = rate, count = count, period = period, era = era, eras = eras,
    state = { key = 0, text = 0, rate = 0, shared = 0, conversions = 0, due = 0, amount = 0 }, -- sized at once
  }
end

local answers = {}

local function decide(verb, first_key)
  local allowed, max_delay_s, max_delay_ns = true, nil, nil
  if verb ~= ALLOW then max_delay_s, max_delay_ns, position = unpack(">I8I4", requests, position) end
  for i = 1, width do
    local rule, cost = rules[i], nil
    cost, position = unpack(">I8", requests, position)
    local state = load(rule, KEYS[first_key + i])
    -- The client knows that a cost over the limit waits for ever.
    local wait = cost > rule.limit and 1 or cost > 0 and rule.routine.wait(rule, state, cost) or 0
    if rule.leaks and max_delay_s and roughly(state.due) / BILLION + 1 >= max_delay_s then
      local delay = state.due + (state.amount > 0 and 1 or 0)
      if less(join(max_delay_s, max_delay_ns), delay) and less(wait, delay) then wait = delay end
    end
    rule.cost, rule.wait, allowed = cost, wait, allowed and wait == 0
  end
  for i = 1, width do
    local rule = rules[i]
    local state, cost = rule.state, rule.cost
    local charged = allowed and verb ~= PEEK and cost > 0
    if charged then rule.routine.charge(rule, state, cost) end
    if verb ~= ALLOW then
      local wait_s, wait_ns = split(rule.wait)
      local due_s, due_ns = split(state.due)
      local mark = charged and rule.routine.mark(rule, state, cost) or string.rep("\0", HEAD_SIZE)
      answers[#answers + 1] = pack(">I8I4I8I4I8c51", wait_s, wait_ns, due_s, due_ns, state.amount, mark)
    end
  end
  if verb == ALLOW then answers[#answers + 1] = allowed and "\1" or "\0" end
end

local function settle(first_key)
  for i = 1, width do
    local rule, billions, rest, refund, mark = rules[i], nil, nil, nil, nil
    billions, rest, refund, mark, position = unpack(">I8I4I8c51", requests, position)
    if billions + rest + refund > 0 and rule.limit > 0 then
      local state = load(rule, KEYS[first_key + i])
      if refund == 0 then
        rule.routine.charge(rule, state, join(billions, rest), true)
      else
        mark = state.text ~= "" and load_mark(rule, state, mark)
        if mark then rule.routine.refund(rule, state, mark, refund) end
      end
    end
  end
end

for first_key = 0, #KEYS - 1, width do
  local verb = string.byte(requests, position)
  position = position + 1
  if verb == SETTLE then settle(first_key) else decide(verb, first_key) end
end
answers[#answers + 1] = pack(">dd", now_s - client_s, now_ns - client_ns) -- how far the server's clock is ahead
return table.concat(answers)
