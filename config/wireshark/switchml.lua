-- A Wireshark dissector for SwitchML over UDP. RoCE needs none: Wireshark decodes it already.
--
-- Copy this file to ~/.local/lib/wireshark/plugins/, or run
--     tshark -X lua_script:switchml.lua -r capture.pcap

local FIRST_PORT, LAST_PORT = 0xbee0, 0xbeef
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
