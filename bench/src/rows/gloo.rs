//! A whole allreduce through PyTorch, against Gloo on the same link and the same two CPUs.

use anyhow::Result;

use super::{
    Testbed,
    hosts::{ELEMENTS, two_hosts},
};
use crate::{pytorch, turns::Comparison};

const TURNS: usize = 3;

pub fn compare(testbed: &Testbed) -> Result<Comparison> {
    let ([first, second], turns) = (testbed.cpus, testbed.turns(TURNS));
    let arguments =
        format!("--bytes {} --calls 3 --turns {turns} --cpu {first} --cpu {second}", 4 * ELEMENTS);
    let rate = |seconds| ELEMENTS as f64 / seconds;
    let turns = pytorch::time(&two_hosts(), "", &arguments)?.into_iter();
    Ok(Comparison::of(&Vec::from_iter(turns.map(|[ours, gloo]| (rate(ours), rate(gloo))))))
}
