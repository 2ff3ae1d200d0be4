"""The Lua scripts. The keys of each have one hash tag, so it is atomic, in a cluster too."""

# Saves a tree if the caller's version is the stored one, or else returns the stored tree. With no write, it only reads.
# Returns what happened, the milliseconds that the key has left, and any version and tree that the caller lacks.
EXCHANGE = """
local key, old_key, known, new = KEYS[1], KEYS[2], ARGV[1], ARGV[2]
local WRITER, VERSION, REMEMBERED_WRITERS, TURN_MILLISECONDS = 12, 24, 256, 250
local head = redis.call('HMGET', key, 'writes', 'turn')
local writes = head[1] or ''
local version = string.sub(writes, 1, VERSION)
local old_last = writes == '' and redis.call('HGET', old_key, 'last')
if old_last then version = 'format 1: ' .. old_last end

if new then
  if string.find(writes, new, 1, true) then return {'saved', redis.call('PTTL', key)} end
  local writer, time = string.sub(new, 1, WRITER), redis.call('TIME')
  local now = time[1] * 1000 + math.floor(time[2] / 1000)
  local turn_holder, turn_end = string.match(head[2] or '', '(%x+) (%d+)')
  local has_turn = not turn_holder or turn_holder == writer or tonumber(turn_end) < now
  if has_turn and version == known then
    local others = string.gsub(writes, writer .. '%x+ ', '')
    writes = string.sub(new .. ' ' .. others, 1, (VERSION + 1) * REMEMBERED_WRITERS)
    redis.call('HSET', key, 'tree', ARGV[3], 'writes', writes, 'turn', '')
    redis.call('EXPIRE', key, ARGV[4])
    if old_last then redis.call('EXPIRE', old_key, 0) end
    return {'saved', ARGV[4] * 1000}
  elseif has_turn and writes ~= '' then
    -- The loser is next, or else a busy writer could keep it out for ever. Its turn ends, since it may have died.
    redis.call('HSET', key, 'turn', string.format('%s %d', writer, now + TURN_MILLISECONDS))
  end
end

if version == known then return {'same', redis.call('PTTL', key)} end
if version == '' then return {'missing', 0} end
if not old_last then return {'newer', redis.call('PTTL', key), version, redis.call('HGET', key, 'tree')} end
local old, entries = redis.call('HMGET', old_key, 'checkpoint', 'checkpoint_at'), {}
for number = (tonumber(old[2]) or 0) + 1, tonumber(old_last) do
  entries[#entries + 1] = redis.call('HGET', old_key, tostring(number))
end
return {'format 1', redis.call('PTTL', old_key), version, old[1] or '', entries}
"""

# Adds a batch of charges to a quota's six totals, unless its writer has sent it before.
# Returns when the hash was made, the totals, and the totals just after that batch.
CHARGE = """
local key, WRITER_SLOTS = KEYS[1], 1024
local writer, batch, seconds, account, known_life = 'writer:' .. ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4], ARGV[5]

local function parse(text)
  local numbers = {}
  for word in string.gmatch(text or '0 0 0 0 0 0', '%S+') do numbers[#numbers + 1] = tonumber(word) end
  return numbers
end
local function show(numbers) return string.format('%.17g %.17g %.17g %.17g %.17g %.17g', unpack(numbers)) end

local head = redis.call('HMGET', key, 'life', 'totals', 'restored', 'writers', writer)
local life, totals, restored, writers = head[1], parse(head[2]), parse(head[3]), tonumber(head[4]) or 0
local last_batch, slot, after_batch = string.match(head[5] or '0 0 ', '(%d+) (%d+) (.*)')
local is_lost, is_new = known_life ~= '' and known_life ~= life, batch > tonumber(last_batch)

-- Each process that remembers a lost hash gives its totals. The highest count, once.
if is_lost then
  for index, remembered in ipairs(parse(ARGV[6])) do
    totals[index] = totals[index] + math.max(0, remembered - restored[index])
    restored[index] = math.max(remembered, restored[index])
  end
  redis.call('HSET', key, 'restored', show(restored))
end

if is_new then
  for index, added in ipairs(parse(ARGV[7])) do totals[index] = totals[index] + added end
  after_batch = show(totals)
  -- Writers come and go, so each takes the oldest slot, and takes another before its own is the oldest.
  if slot == '0' or writers - tonumber(slot) >= WRITER_SLOTS / 2 then
    writers = writers + 1
    slot = tostring(writers)
    local evicted = redis.call('HGET', key, 'slot:' .. writers % WRITER_SLOTS)
    local evicted_slot = evicted and string.match(redis.call('HGET', key, evicted) or '', '%d+ (%d+)')
    if evicted_slot == tostring(writers - WRITER_SLOTS) then redis.call('HDEL', key, evicted) end
    redis.call('HSET', key, 'writers', writers, 'slot:' .. writers % WRITER_SLOTS, writer)
  end
  redis.call('HSET', key, writer, ARGV[2] .. ' ' .. slot .. ' ' .. after_batch)
end

if is_lost or is_new then
  life = life or table.concat(redis.call('TIME'), '.')
  redis.call('HSET', key, 'life', life, 'totals', show(totals), 'account', account)
  if seconds ~= '0' then redis.call('EXPIRE', key, seconds) end
end
return {life or '', show(totals), after_batch}
"""

# The window that a quota is in. The first process to ask sets it, so that a new time zone does not begin another.
SHARE_WINDOW = """
local window = redis.call('HMGET', KEYS[1], 'start', 'end')
if window[2] and tonumber(window[2]) > tonumber(ARGV[3]) then return window end
redis.call('HSET', KEYS[1], 'start', ARGV[1], 'end', ARGV[2])
redis.call('EXPIRE', KEYS[1], ARGV[2] - ARGV[3])
return {ARGV[1], ARGV[2]}
"""

READ_QUOTA = "return redis.call('HMGET', KEYS[1], 'account', 'totals')"
READ_BOOKMARK = "return redis.call('HGET', KEYS[1], 'bookmark')"
WRITE_BOOKMARK = "redis.call('HSET', KEYS[1], 'bookmark', ARGV[1]) return redis.call('EXPIRE', KEYS[1], 86400)"

# A user who may not run INFO gets nothing.
READ_EVICTION_POLICY = """
local info = redis.pcall('INFO', 'memory')
return type(info) == 'string' and string.match(info, 'maxmemory_policy:(%S+)') or ''
"""

# Whether a tree, in either format, has this text in it.
HAS_TEXT = """
local function has_text(key, field) return string.find(redis.call('HGET', key, field) or '', ARGV[1], 1, true) end
if has_text(KEYS[1], 'tree') or has_text(KEYS[2], 'checkpoint') then return 1 end
local old = redis.call('HMGET', KEYS[2], 'last', 'checkpoint_at')
for number = (tonumber(old[2]) or 0) + 1, tonumber(old[1]) or 0 do
  if has_text(KEYS[2], tostring(number)) then return 1 end
end
return 0
"""
