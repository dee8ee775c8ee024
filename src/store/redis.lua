-- Every operation on the store, each one atomic.
-- A record is the hash allocgate:TABLE:ID; its due time is also its score in allocgate:TABLE-due.
local operation, run, table_name = ARGV[1], ARGV[2], ARGV[3]

-- The gateways must see a record fall due before Redis drops it, even after a long outage.
local KEPT_PAST_DUE = 24 * 3600 * 1000

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function record_key(name, id) return 'allocgate:' .. name .. ':' .. id end
local function index_key(name) return 'allocgate:' .. name .. '-due' end

-- Returns {id, revision, body, milliseconds past due, restored}, or nil.
local function read(id)
  local revision, body, due, written_in = unpack(
    redis.call('HMGET', record_key(table_name, id), 'revision', 'body', 'due', 'run'))
  if not revision then return nil end
  if written_in == run then return {id, revision, body, now - due, 0} end
  -- A changed revision, so that no writer can replace a restored record without seeing that it is.
  return {id, 'restored-' .. revision, body, now - due, 1}
end

local function put(name, id, revision, body, due_in)
  local key, due = record_key(name, id), now + due_in
  redis.call('HSET', key, 'revision', revision, 'body', body, 'due', due, 'run', run)
  redis.call('PEXPIRE', key, due_in + KEPT_PAST_DUE)
  redis.call('ZADD', index_key(name), due, id)
end

if operation == 'read' then
  return {read(ARGV[4])}
end

if operation == 'due' then
  local index, records = index_key(table_name), {}
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', index, '-inf', now, 'LIMIT', ARGV[4], ARGV[5])) do
    local record = read(id)
    if record then records[#records + 1] = record else redis.call('ZREM', index, id) end
  end
  return records
end

-- 'write'. An empty `expected` means no record; an empty `body` deletes.
local id, expected, revision, body, due_in, most = unpack(ARGV, 4, 9)
local current = read(id)
if (current and current[2] or '') ~= expected then return {'conflict', {current}} end
if body == '' then
  redis.call('DEL', record_key(table_name, id))
  redis.call('ZREM', index_key(table_name), id)
elseif not current and redis.call('ZCARD', index_key(table_name)) >= tonumber(most) then
  return {'full', {}}
else
  -- At maxmemory Redis refuses a script's first write unless it frees memory. A call that has
  -- its key must be able to finish.
  if current then redis.call('DEL', record_key(table_name, id)) end
  put(table_name, id, revision, body, due_in)
end
for at = 10, #ARGV, 3 do
  put('recovery', ARGV[at], revision, ARGV[at + 1], ARGV[at + 2])
end
return {'done', {}}
