"""The Lua scripts. Each works on one key, so it is atomic, in a cluster too."""

# Appends the entries that the log does not have yet, and returns what the caller has not read.
APPEND_AND_READ = """
local key, IDS_IN_A_FIELD, ID_FIELDS = KEYS[1], 64, 64
local known_life, cursor, last_id, seconds, checkpoint = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4], ARGV[5]
local head = redis.call('HMGET', key, 'life', 'last', 'checkpoint_at')
local life, last, checkpoint_at = head[1], tonumber(head[2]) or 0, tonumber(head[3]) or 0

local function ids_field(number) return 'ids:' .. math.floor((number - 1) / IDS_IN_A_FIELD) % ID_FIELDS end

-- A restart makes a new life. A failover can lose the end of the log, which others then write over.
if cursor > 0 then
  if life ~= known_life or cursor > last then return {'lost'} end
  if last - cursor < IDS_IN_A_FIELD * (ID_FIELDS - 1) then
    local at = (cursor - 1) % IDS_IN_A_FIELD * (#last_id + 1)
    if string.sub(redis.call('HGET', key, ids_field(cursor)) or '', at + 1, at + #last_id) ~= last_id then
      return {'lost'}
    end
  end
end

local writes = {}
local function write(field, value) writes[#writes + 1] = field; writes[#writes + 1] = value end

if #ARGV > 5 then
  local fields, ids, changed, before = {}, {}, {}, last
  for index = 0, math.min(math.floor(last / IDS_IN_A_FIELD), ID_FIELDS - 1) do fields[index + 1] = 'ids:' .. index end
  for index, value in ipairs(redis.call('HMGET', key, unpack(fields))) do ids[fields[index]] = value or '' end
  -- Searching the text is cheaper for a few entries, and a set for many.
  local seen, has_many = {}, #ARGV > 5 + 2 * 24
  for _, value in pairs(has_many and ids or {}) do
    for id in string.gmatch(value, '%x+ ') do seen[id] = true end
  end
  local function is_known(id)
    if has_many then return seen[id] end
    for _, value in pairs(ids) do
      if string.find(value, id, 1, true) then return true end
    end
  end
  for index = 6, #ARGV, 2 do
    local id = ARGV[index] .. ' '
    if not is_known(id) then
      last = last + 1
      local field = ids_field(last)
      ids[field], changed[field] = ((last - 1) % IDS_IN_A_FIELD > 0 and ids[field] or '') .. id, true
      write(tostring(last), ARGV[index + 1])
    end
  end
  for field in pairs(changed) do write(field, ids[field]) end
  if last > before then write('last', last) end
  if not life then
    life = table.concat(redis.call('TIME'), '.')
    write('life', life)
  end
end

local trims = checkpoint ~= '' and cursor > checkpoint_at
if trims then
  write('checkpoint', checkpoint)
  write('checkpoint_at', cursor)
end
if #writes > 0 then
  redis.call('HSET', key, unpack(writes))
  redis.call('EXPIRE', key, seconds)
end
if trims then
  for number = checkpoint_at + 1, cursor do redis.call('HDEL', key, tostring(number)) end
  checkpoint_at = cursor
end

local entries = {}
for number = math.max(cursor, checkpoint_at) + 1, last do
  entries[#entries + 1] = redis.call('HGET', key, tostring(number))
end
if cursor == last then return {} end
local state = cursor < checkpoint_at and redis.call('HGET', key, 'checkpoint') or ''
return {life, last, checkpoint_at, state, table.concat(entries, '\\n'), redis.call('PTTL', key)}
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

READ_QUOTA = "return redis.call('HMGET', KEYS[1], 'account', 'totals')"

# Whether a log has this text in it.
HAS_TEXT = """
local head = redis.call('HMGET', KEYS[1], 'last', 'checkpoint_at', 'checkpoint')
if string.find(head[3] or '', ARGV[1], 1, true) then return 1 end
for number = (tonumber(head[2]) or 0) + 1, tonumber(head[1]) or 0 do
  if string.find(redis.call('HGET', KEYS[1], tostring(number)) or '', ARGV[1], 1, true) then return 1 end
end
return 0
"""
