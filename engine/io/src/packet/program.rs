//! The filter as a classic BPF program, which a socket may have without any privilege.

use libc::*;
use socket2::SockFilter;

use crate::{
    Filter,
    filter::{self, Field, Label, Step},
};

fn op(opcode: u32, operand: u32) -> SockFilter {
    SockFilter::new(opcode as u16, 0, 0, operand)
}

/// Skips `equal` instructions if the accumulator holds `value`, and `unequal` ones if not.
fn compare(value: u32, equal: u8, unequal: u8) -> SockFilter {
    SockFilter::new((BPF_JMP | BPF_JEQ) as u16, equal, unequal, value)
}

pub fn take_nothing() -> [SockFilter; 1] {
    [op(BPF_RET, 0)]
}

pub fn assemble(filter: &Filter) -> Vec<SockFilter> {
    let mut program = vec![
        // A fanout group sees what the host sends, whatever PACKET_IGNORE_OUTGOING says.
        op(BPF_LD | BPF_ABS, (SKF_AD_OFF + SKF_AD_PKTTYPE) as u32),
        compare(PACKET_OUTGOING.into(), 0, 1),
        op(BPF_RET, 0),
        op(BPF_LDX | BPF_IMM, 0),
    ];
    program.extend(filter::assemble(&filter::steps(filter), encode));
    program
}

fn encode(step: Step, distance: &dyn Fn(Label) -> usize) -> Vec<SockFilter> {
    // A comparison reaches only 255 instructions, so it guards a jump that reaches any.
    let jump = |to| op(BPF_JMP | BPF_JA, distance(to) as u32);
    match step {
        Step::Load(Field { offset, len }) => {
            let width = match len {
                1 => BPF_B,
                2 => BPF_H,
                _ => BPF_W,
            };
            vec![op(BPF_LD | BPF_IND | width, offset.into())]
        }
        Step::SkipTag => vec![op(BPF_LDX | BPF_IMM, 4)],
        Step::And(mask) => vec![op(BPF_ALU | BPF_AND, mask)],
        Step::JumpIf(value, to) => vec![compare(value, 0, 1), jump(to)],
        Step::JumpUnless(value, to) => vec![compare(value, 1, 0), jump(to)],
        Step::Mark(_) => vec![],
        Step::Take => vec![op(BPF_RET, u32::MAX)],
        Step::Leave => vec![op(BPF_RET, 0)],
    }
}
