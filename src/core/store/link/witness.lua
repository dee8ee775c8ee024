-- Decides whether a restart of Redis lost any write, and then runs `operate`, the store's script.
-- That script is told the epoch in place of the run: the first of the runs that have followed each
-- other with no loss. So it takes a record for restored only if something may be missing.
--
-- Returns {milliseconds to wait, writes in this run, result}. If there is a wait, nothing was done.
local key, operation, run = KEYS[1], ARGV[1], ARGV[2]
local seen_run, seen_writes = ARGV[3], tonumber(ARGV[4])

-- How long every replica has to reconnect and say what it saw. It covers a connection that times
-- out, and the pause before the next sweep.
local HEARING = 3000
-- No sweep takes a lease for this much longer, so that calls can renew the ones that ran out.
local RENEWAL = 2000

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local saved, writes = unpack(redis.call('HMGET', key, 'history', 'writes'))
local history = saved and cjson.decode(saved) or {run = run, epoch = run, decide_at = 0}
local changed = not saved
writes = tonumber(writes) or 0

if history.run ~= run then
  history = {
    run = run,
    epoch = history.confirmed and history.epoch or history.run,
    last_run = history.run,
    last_writes = writes,
    decide_at = now + HEARING,
  }
  writes, changed = 0, true
end

if history.epoch ~= run then
  local saw_restart = seen_run ~= '' and seen_run ~= run
  local saw_more = saw_restart and (seen_run ~= history.last_run or seen_writes > history.last_writes)
  if saw_more or not (saw_restart or history.confirmed or now < history.decide_at) then
    history.epoch, changed = run, true
  elseif saw_restart and not history.confirmed then
    history.confirmed, changed = true, true
  end
end

if changed then
  -- At maxmemory Redis refuses a script's first write unless it frees memory.
  redis.call('DEL', key)
  redis.call('HSET', key, 'history', cjson.encode(history), 'writes', writes)
end

if history.epoch ~= run and now < history.decide_at then
  return {math.min(history.decide_at - now, HEARING), writes, {}}
end
if operation == 'due' and now < history.decide_at + RENEWAL then
  return {0, writes, {}}
end

local keys, arguments = {}, {operation, history.epoch}
for at = 2, #KEYS do keys[at - 1] = KEYS[at] end
for at = 5, #ARGV do arguments[at - 2] = ARGV[at] end
local result = operate(keys, arguments)
if operation == 'write' and result[1] == 'done' then
  writes = writes + 1
  redis.call('HSET', key, 'writes', writes)
end
return {0, writes, result}
