-- Replaces one replica's document and returns the others', as {milliseconds left, body}.
-- A member of the sorted set is a replica's id and then its body; its score is when it expires.
-- The set itself has no TTL, which would let a full Redis evict it.
local key, id, body, lifetime = KEYS[1], ARGV[3], ARGV[4], ARGV[5]

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local members, others = redis.call('ZRANGEBYSCORE', key, '-inf', '+inf', 'WITHSCORES'), {}
for at = 1, #members, 2 do
  local member, left = members[at], members[at + 1] - now
  if left <= 0 or member:sub(1, #id) == id then
    redis.call('ZREM', key, member)
  else
    others[#others + 1] = {left, member:sub(#id + 1)}
  end
end
redis.call('ZADD', key, now + lifetime, id .. body)
return others
