-- Every operation on the store, each one atomic. It touches no key that is not in KEYS.
-- A record is a hash; its due time is also its id's score in its table's index, KEYS[1].
-- Nothing has a TTL, because the volatile-* policies evict whatever has one.
local operation, run, index = ARGV[1], ARGV[2], KEYS[1]

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Returns {id, revision, body, milliseconds past due, restored}, or nil.
local function read(key, id)
  local revision, body, due, written_in = unpack(
    redis.call('HMGET', key, 'revision', 'body', 'due', 'run'))
  if not revision then return nil end
  if written_in == run then return {id, revision, body, now - due, 0} end
  -- A changed revision, so that no writer can replace a restored record without seeing that it is.
  return {id, 'restored-' .. revision, body, now - due, 1}
end

-- `no_ttl` tells a record from one of release 0.1, which has a TTL. Asking Redis instead would
-- need rights that existing users' ACLs do not give. It repeats the revision, because that release
-- can write over a recovery and leave the field there.
local function set(key, revision, body, due, written_in)
  redis.call('HSET', key, 'revision', revision, 'body', body, 'due', due, 'run', written_in,
    'no_ttl', revision)
end

local function put(its_index, key, id, revision, body, due_in)
  local due = now + due_in
  set(key, revision, body, due, run)
  redis.call('ZADD', its_index, due, id)
end

if operation == 'read' then
  return {read(KEYS[2], ARGV[3])}
end

if operation == 'due' then
  return redis.call('ZRANGEBYSCORE', index, '-inf', now, 'LIMIT', ARGV[3], ARGV[4])
end

-- Those of these records that are still due. An id whose record has gone leaves the index.
if operation == 'collect' then
  local records = {}
  for at = 2, #KEYS do
    local record = read(KEYS[at], ARGV[at + 1])
    if not record then
      redis.call('ZREM', index, ARGV[at + 1])
    elseif record[4] >= 0 then
      records[#records + 1] = record
    end
  end
  return records
end

-- Some of the ids that are due after ARGV[3], with the time to ask after next. The page holds
-- every id of its last millisecond.
if operation == 'page' then
  local after = '(' .. ARGV[3]
  local page = redis.call('ZRANGEBYSCORE', index, after, '+inf', 'WITHSCORES', 'LIMIT', 0, ARGV[4])
  local last = page[#page] or ARGV[3]
  return {last, redis.call('ZRANGEBYSCORE', index, after, last)}
end

-- Writes these records again, unchanged but without a TTL. Returns how many had one.
if operation == 'persist' then
  local count = 0
  for at = 2, #KEYS do
    local revision, body, due, written_in, no_ttl = unpack(
      redis.call('HMGET', KEYS[at], 'revision', 'body', 'due', 'run', 'no_ttl'))
    if revision and no_ttl ~= revision then
      redis.call('DEL', KEYS[at])
      set(KEYS[at], revision, body, due, written_in or '')
      count = count + 1
    end
  end
  return count
end

-- 'write'. An empty `expected` means no record; an empty `body` deletes. A `most` of 0 asks for
-- the record to be added however full Redis is.
local key, id, expected, revision, body, due_in, most = KEYS[2], unpack(ARGV, 3, 8)
local current = read(key, id)
if (current and current[2] or '') ~= expected then return {'conflict', {current}} end
if body == '' then
  redis.call('DEL', key)
  redis.call('ZREM', index, id)
elseif not current and most ~= '0' and redis.call('ZCARD', index) >= tonumber(most) then
  return {'full', {}}
else
  -- At maxmemory Redis refuses a script's first write unless it frees memory. A call that has
  -- its key must be able to finish.
  if current or most == '0' then redis.call('DEL', key) end
  put(index, key, id, revision, body, due_in)
end
-- KEYS[3] is the recoveries' index. Each key after it has three arguments: id, body and due_in.
for number = 4, #KEYS do
  local at = 9 + 3 * (number - 4)
  -- A record that is written over would keep any TTL that it has.
  redis.call('DEL', KEYS[number])
  put(KEYS[3], KEYS[number], ARGV[at], revision, ARGV[at + 1], ARGV[at + 2])
end
return {'done', {}}
