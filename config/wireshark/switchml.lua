-- Wireshark dissectors for the Tofino's format over UDP (`switchml`) and for the native protocol
-- (`swml`). They share their ports, and so this file. Wireshark decodes RoCE already.
--
-- Copy this file to ~/.local/lib/wireshark/plugins/, or run
--     tshark -X lua_script:switchml.lua -r capture.pcap

local FIRST_PORT, LAST_PORT = 0xbee0, 0xbeef

-- The native protocol

local MARKER, NATIVE_HEADER_LEN = 0x5f, 40
local RESULT, QUERY, STATUS, PROBE, ECHO, REQUEST, TICKET = 1, 2, 3, 5, 6, 7, 9
local kinds = {
    [0] = "Data", "Result", "Query", "Status", "Mismatch", "Probe", "Echo", "Request", "Receipt",
    "Ticket",
}
local types = {
    [0] = "i32", "i64", "f16", "bf16", "f32", "f64", "f32 as bf16", "f32 as mxfp8", "bf16 as mxfp8",
    "bytes",
}
local ALLREDUCE, ALL_GATHER = 0, 2
local patterns = { [0] = "allreduce", "reduce-scatter", "all-gather" }
local operators = { [0] = "sum", "min", "max", "avg" }
local states = { [0] = "missing", "waiting", "complete", "mismatched" }
local signals = { [0] = "clear", "mistake", "loss", "overflow" }

local swml = Proto("swml", "swml native protocol")
local native = {
    kind = ProtoField.uint8("swml.kind", "Kind", base.DEC, kinds),
    rank = ProtoField.uint8("swml.rank", "Rank"),
    signal = ProtoField.uint8("swml.signal", "Signal", base.DEC, signals, 0x03),
    lead_bits = ProtoField.uint8("swml.lead_bits", "Bits of the lead", base.DEC, nil, 0xf0),
    marked = ProtoField.bool("swml.marked", "Marks follow the values", 8, nil, 0x04),
    final = ProtoField.bool("swml.final", "The values are the result", 8, nil, 0x08),
    check = ProtoField.uint32("swml.check", "Check", base.HEX),
    key = ProtoField.uint64("swml.key", "Key", base.HEX),
    job_id = ProtoField.uint16("swml.job_id", "Job id"),
    slot = ProtoField.uint16("swml.slot", "Slot"),
    round = ProtoField.uint64("swml.round", "Round"),
    call = ProtoField.uint32("swml.call", "Call"),
    block = ProtoField.uint32("swml.block", "Block"),
    type = ProtoField.uint8("swml.type", "Type", base.DEC, types, 0x0f),
    operator = ProtoField.uint8("swml.operator", "Operator", base.DEC, operators, 0x30),
    pattern = ProtoField.uint8("swml.pattern", "Pattern", base.DEC, patterns, 0xc0),
    segments = ProtoField.uint16("swml.segments", "Segments", base.DEC, nil, 0x7fff),
    owner = ProtoField.bool("swml.owner", "The sender owns the block", 16, nil, 0x8000),
    length = ProtoField.uint64("swml.length", "Elements in the call, or in a segment"),
    body = ProtoField.bytes("swml.body", "Body"),
    ticket = ProtoField.uint32("swml.ticket", "Ticket", base.HEX),
    scale = ProtoField.uint8("swml.scale", "Scale of a group"),
    state = ProtoField.uint8("swml.state", "State", base.DEC, states),
    integer = ProtoField.int64("swml.integer", "Value"),
    float = ProtoField.double("swml.float", "Value"),
}
swml.fields = native

local bad_header = ProtoExpert.new("swml.bad_header",
    "The header is short, or has an unknown kind, pattern or type",
    expert.group.MALFORMED, expert.severity.ERROR)
swml.experts = { bad_header }

-- Returns a reader of 16-bit floats, which Wireshark lacks.
local function short_float(fraction_bits)
    local one, exponents = 2 ^ fraction_bits, 2 ^ (15 - fraction_bits)
    return function(range)
        local bits = range:le_uint()
        local fraction, exponent = bits % one / one, math.floor(bits / one) % exponents
        local size = (math.min(exponent, 1) + fraction)
            * 2 ^ (math.max(exponent, 1) - (exponents / 2 - 1))
        if exponent == exponents - 1 then
            size = fraction == 0 and math.huge or 0 / 0
        end
        return bits >= 0x8000 and -size or size
    end
end

local function integer(range) return range:le_int64() end
local function float(range) return range:le_float() end
local f16, bf16 = short_float(10), short_float(7)

-- For each type with plain values: the field of a value, its size, and its reader.
local layouts = {
    [0] = { native.integer, 4, function(range) return Int64(range:le_int()) end },
    { native.integer, 8, integer },
    { native.float, 2, f16 },
    { native.float, 2, bf16 },
    { native.float, 4, float },
    { native.float, 8, float },
    { native.float, 2, bf16 },
}
local is_mxfp8 = { [7] = true, [8] = true }
local MXFP8_GROUP, NAN_SCALE = 32, 255

-- Reads an e4m3, which has no infinities.
local function e4m3(bits)
    local fraction, exponent = bits % 8 / 8, math.floor(bits / 8) % 16
    local size = (math.min(exponent, 1) + fraction) * 2 ^ (math.max(exponent, 1) - 7)
    return bits % 128 == 127 and 0 / 0 or bits >= 128 and -size or size
end

-- The scales of all groups come first. A snap length may have cut the rest off.
local function dissect_mxfp8(bytes, body, whole_len)
    local groups = math.floor(whole_len / (MXFP8_GROUP + 1))
    for at = 0, math.min(groups * (MXFP8_GROUP + 1), bytes:len()) - 1 do
        if at < groups then
            body:add(native.scale, bytes(at, 1))
        else
            local scale = bytes(math.floor((at - groups) / MXFP8_GROUP), 1):uint()
            local factor = scale == NAN_SCALE and 0 / 0 or 2 ^ (scale - 127)
            body:add(native.float, bytes(at, 1), e4m3(bytes(at, 1):uint()) * factor)
        end
    end
end

local function dissect_native_body(bytes, whole_len, tree, kind, value_type, is_marked)
    local body = tree:add(native.body, bytes)
    if kind == STATUS then
        for at = 0, bytes:len() - 1 do
            body:add(native.state, bytes(at, 1))
        end
    elseif (kind == REQUEST or kind == TICKET) and bytes:len() == 4 then
        body:add_le(native.ticket, bytes)
    elseif kind <= RESULT and is_mxfp8[value_type] then
        dissect_mxfp8(bytes, body, whole_len)
    elseif kind <= RESULT and layouts[value_type] then
        local layout = layouts[value_type]
        local field, size, read = layout[1], layout[2], layout[3]
        -- Each value then has a bit of the marks too.
        local count = math.floor(8 * bytes:len() / (8 * size + (is_marked and 1 or 0)))
        for at = 0, (count - 1) * size, size do
            body:add(field, bytes(at, size), read(bytes(at, size)))
        end
    end
end

local function dissect_native(bytes, packet, root)
    packet.cols.protocol = "swml"
    local tree = root:add(swml, bytes())
    if bytes:len() < NATIVE_HEADER_LEN then
        tree:add_proto_expert_info(bad_header)
        return
    end

    local at = {}
    for _, place in ipairs({
        { "kind", 1, 1 }, { "rank", 2, 1 }, { "signal", 3, 1 }, { "lead_bits", 3, 1 },
        { "marked", 3, 1 }, { "final", 3, 1 },
        { "check", 4, 4 },
        { "key", 8, 8 }, { "job_id", 8, 2 }, { "slot", 16, 2 }, { "round", 18, 6 },
        { "call", 24, 4 }, { "block", 28, 4 }, { "type", 32, 1 }, { "operator", 32, 1 },
        { "pattern", 32, 1 }, { "segments", 33, 2 }, { "owner", 33, 2 }, { "length", 35, 5 },
    }) do
        local name = place[1]
        at[name] = bytes(place[2], place[3])
        tree:add_le(native[name], at[name])
    end
    local kind, value_type = at.kind:uint(), at.type:bitfield(4, 4)
    local operator, pattern = at.operator:bitfield(2, 2), at.pattern:bitfield(0, 2)
    if not (kinds[kind] and types[value_type] and patterns[pattern]) then
        tree:add_proto_expert_info(bad_header)
        return
    end
    if bytes:len() > NATIVE_HEADER_LEN then
        local is_marked = at.marked:bitfield(5, 1) == 1
        local whole_len = bytes:reported_len() - NATIVE_HEADER_LEN
        dissect_native_body(bytes(NATIVE_HEADER_LEN), whole_len, tree, kind, value_type, is_marked)
    end

    local info = string.format("%s job=#%d rank=%d",
        kinds[kind], at.job_id:le_uint(), at.rank:uint())
    local has_slot = kind ~= PROBE and kind ~= ECHO
    if has_slot then
        info = info .. string.format(" slot=%d round=%s",
            at.slot:le_uint(), tostring(at.round:le_uint64()))
    end
    if has_slot and kind ~= QUERY and kind ~= STATUS then
        local what, length = operators[operator], tostring(at.length:le_uint64())
        if pattern ~= ALLREDUCE then
            what = pattern == ALL_GATHER and patterns[pattern] or "scattered " .. what
            length = string.format("%d x %s", at.segments:le_uint() % 0x8000, length)
        end
        info = info .. string.format(" call=%.0f block=%.0f %s of %s %s%s",
            at.call:le_uint(), at.block:le_uint(), what, length, types[value_type],
            at.owner:le_uint() >= 0x8000 and " owner" or "")
    end
    local signal = at.signal:bitfield(6, 2)
    packet.cols.info = info .. (signal > 0 and " " .. signals[signal] or "")
end

-- A RoCE rank's probes and their echoes are the bodies of SENDs.
local UC_SEND_ONLY = 0x24
local opcode = Field.new("infiniband.bth.opcode")
swml:register_heuristic("infiniband.payload", function(bytes, packet, root)
    local is_probe = opcode() and opcode().value == UC_SEND_ONLY
        and bytes:len() >= NATIVE_HEADER_LEN and bytes(0, 1):uint() == MARKER
    if is_probe then
        dissect_native(bytes, packet, root)
    end
    return is_probe or false
end)

-- The Tofino's format

local HEADER_LEN = 10

local sizes = {}
for code = 0, 5 do
    sizes[code] = string.format("%d bytes", 128 * 2 ^ code)
end

local switchml = Proto("switchml", "SwitchML")
local fields = {
    type = ProtoField.uint8("switchml.type", "Message type", base.DEC, nil, 0xf0),
    size = ProtoField.uint8("switchml.size", "Payload size", base.DEC, sizes, 0x07),
    job = ProtoField.uint8("switchml.job_number", "Job number"),
    tsi = ProtoField.uint32("switchml.tsi", "Packet index (tsi)"),
    set = ProtoField.uint16("switchml.set", "Set", base.DEC, nil, 0x8000),
    slot = ProtoField.uint16("switchml.slot", "Slot", base.DEC, nil, 0x3fff),
    e0 = ProtoField.int8("switchml.e0", "Exponent 0"),
    e1 = ProtoField.int8("switchml.e1", "Exponent 1"),
    values = ProtoField.bytes("switchml.values", "Values"),
    value = ProtoField.int32("switchml.value", "Value"),
}
switchml.fields = fields

local wrong_length = ProtoExpert.new("switchml.wrong_length",
    "The length does not match the header", expert.group.MALFORMED, expert.severity.ERROR)
switchml.experts = { wrong_length }

function switchml.dissector(bytes, packet, root)
    if bytes:len() > 0 and bytes(0, 1):uint() == MARKER then
        return dissect_native(bytes, packet, root)
    end
    packet.cols.protocol = "SwitchML"
    local tree = root:add(switchml, bytes())
    if bytes:len() < HEADER_LEN then
        tree:add_proto_expert_info(wrong_length)
        return
    end

    local first, tsi, index = bytes(0, 1), bytes(2, 4), bytes(6, 2)
    tree:add(fields.type, first)
    tree:add(fields.size, first)
    tree:add(fields.job, bytes(1, 1))
    tree:add_le(fields.tsi, tsi)
    tree:add(fields.set, index)
    tree:add(fields.slot, index)
    tree:add(fields.e0, bytes(8, 1))
    tree:add(fields.e1, bytes(9, 1))

    if bytes:reported_len() - HEADER_LEN ~= 128 * 2 ^ first:bitfield(5, 3) then
        tree:add_proto_expert_info(wrong_length)
    end
    if bytes:len() > HEADER_LEN then
        local values = tree:add(fields.values, bytes(HEADER_LEN))
        for at = HEADER_LEN, bytes:len() - 4, 4 do
            values:add(fields.value, bytes(at, 4))
        end
    end

    local to_switch = packet.dst_port >= FIRST_PORT and packet.dst_port <= LAST_PORT
    packet.cols.info = string.format("%s slot=%d set=%d job_number=%d tsi=%d",
        to_switch and "Contribution" or "Result", index:bitfield(2, 14), index:bitfield(0, 1),
        bytes(1, 1):uint(), tsi:le_uint())
end

for port = FIRST_PORT, LAST_PORT do
    DissectorTable.get("udp.port"):add(port, switchml)
end
