//! The filter as an XDP program.

use crate::{
    Filter,
    filter::{self, Field, Label, Step},
};

/// A `struct bpf_insn`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

/// The value that the steps work on, and the program's result.
const VALUE: u8 = 0;
/// The `struct xdp_md` on entry, and a helper's first argument.
const CONTEXT: u8 = 1;
const FRAME: u8 = 6;
const FRAME_END: u8 = 7;
const SCRATCH: u8 = 8;

const LOAD_32: u8 = 0x61;
const LOAD_16: u8 = 0x69;
const LOAD_8: u8 = 0x71;
const LOAD_WIDE: u8 = 0x18;
const MOVE: u8 = 0xb7;
const COPY: u8 = 0xbf;
const ADD: u8 = 0x07;
const AND_32: u8 = 0x54;
const FROM_BIG_ENDIAN: u8 = 0xdc;
const JUMP_EQUAL_32: u8 = 0x16;
const JUMP_UNEQUAL_32: u8 = 0x56;
const JUMP_ABOVE_REGISTER: u8 = 0x2d;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

const XDP_DROP: i32 = 1;
const XDP_PASS: i32 = 2;
const PSEUDO_MAP_FD: u8 = 1;
const HELPER_REDIRECT_MAP: i32 = 51;

/// Offsets in `struct xdp_md`.
const DATA: i16 = 0;
const DATA_END: i16 = 4;
const RX_QUEUE_INDEX: i16 = 16;

fn op(opcode: u8, to: u8, from: u8, offset: i16, immediate: i32) -> Instruction {
    let registers = if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
    Instruction { opcode, registers, offset, immediate }
}

/// Returns a program that sends the filter's frames to the socket that the map `sockets` has for
/// their queue.
pub fn assemble(filter: &Filter, sockets: i32) -> Vec<Instruction> {
    let mut program =
        vec![op(LOAD_32, FRAME, CONTEXT, DATA, 0), op(LOAD_32, FRAME_END, CONTEXT, DATA_END, 0)];
    program.extend(filter::assemble(&filter::steps(filter), |step, to| encode(step, to, sockets)));
    program
}

fn encode(step: Step, distance: &dyn Fn(Label) -> usize, sockets: i32) -> Vec<Instruction> {
    let jump = |opcode, value, to| vec![op(opcode, VALUE, 0, distance(to) as i16, value as i32)];
    match step {
        Step::Load(field) => load(field, distance(Label::NotOurs)),
        Step::SkipTag => vec![op(ADD, FRAME, 0, 0, 4)],
        Step::And(mask) => vec![op(AND_32, VALUE, 0, 0, mask as i32)],
        Step::JumpIf(value, to) => jump(JUMP_EQUAL_32, value, to),
        Step::JumpUnless(value, to) => jump(JUMP_UNEQUAL_32, value, to),
        Step::Mark(_) => vec![],
        Step::Leave => vec![op(MOVE, VALUE, 0, 0, XDP_PASS), op(EXIT, 0, 0, 0, 0)],
        // This is `return bpf_redirect_map(sockets, queue, XDP_DROP)`, which drops the frame if its
        // queue has no socket.
        Step::Take => vec![
            op(LOAD_32, 2, CONTEXT, RX_QUEUE_INDEX, 0),
            op(LOAD_WIDE, 1, PSEUDO_MAP_FD, 0, sockets),
            op(0, 0, 0, 0, 0),
            op(MOVE, 3, 0, 0, XDP_DROP),
            op(CALL, 0, 0, 0, HELPER_REDIRECT_MAP),
            op(EXIT, 0, 0, 0, 0),
        ],
    }
}

/// Encodes a load, behind the bounds check that the verifier demands.
fn load(Field { offset, len }: Field, to_not_ours: usize) -> Vec<Instruction> {
    let read = |opcode| op(opcode, VALUE, FRAME, offset as i16, 0);
    let access = match len {
        1 => vec![read(LOAD_8)],
        2 => vec![read(LOAD_16), op(FROM_BIG_ENDIAN, VALUE, 0, 0, 16)],
        _ => vec![read(LOAD_32), op(FROM_BIG_ENDIAN, VALUE, 0, 0, 32)],
    };
    let check = vec![
        op(COPY, SCRATCH, FRAME, 0, 0),
        op(ADD, SCRATCH, 0, 0, (offset + len).into()),
        op(JUMP_ABOVE_REGISTER, SCRATCH, FRAME_END, (access.len() + to_not_ours) as i16, 0),
    ];
    [check, access].concat()
}
