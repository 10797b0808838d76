//! A job is read in short visits, which add up to all of it.

use swml_switch::{JobReading, JobSpec, SETS_PER_VISIT};
use swml_wire::{MAX_SLOTS, switchml::Header};

use crate::{
    rig::{Rig, SIZE},
    udp::packet,
};

#[test]
fn the_largest_job_takes_many_short_visits() {
    let spec = JobSpec::udp(128, Some(SIZE), false);
    let mut rig = Rig::udp(1, &spec);
    for slot in 0..MAX_SLOTS as u16 {
        rig.0[0].set_time(u64::from(slot) + 1);
        rig.send_udp(&packet((slot / 128) as u8, Header { slot, ..Header::default() }, 1));
    }
    let (mut reading, mut sets) = (JobReading::new(&spec), Vec::new());
    let read_ranks = |&first: &usize| rig.0[0].read_ranks(0, first, &mut reading);
    assert_eq!(std::iter::successors(Some(0), read_ranks).count(), 16);
    let mut next = Some(0);
    while let Some(first) = next {
        next = rig.0[0].read_sets(0, first, &mut sets);
        assert!(sets.len() <= SETS_PER_VISIT);
        reading.add_sets(&sets);
    }
    assert!(reading.ranks.iter().all(|rank| rank.counters.new_data() == 128 && rank.is_waiting));
    assert_eq!([reading.slots_used, reading.unfinished_sets], [MAX_SLOTS; 2]);
    assert_eq!([0, 127].map(|rank| reading.ranks[rank].owed_since), [Some(129), Some(1)]);
    assert_eq!(reading.last_progress, Some(MAX_SLOTS as u64));
}
