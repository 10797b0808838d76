//! How claims and offers become a job.

use std::collections::BTreeSet;

use swml_limits::{MAX_JOB_MEMORY, MAX_JOB_NAME_LEN, MAX_NAMED_JOBS, RefusalKind};
use swml_membership::Loss;
use swml_proto::{Claim, Embedding, Offer, Report, Terms, job_news::News, join_step::Step};
use swml_switch::Layout;
use swml_wire::{
    MAX_SLOTS, MAX_WORKERS,
    native::{self, payload_within},
};

use crate::rig::*;

#[test]
fn a_job_forms_on_the_least_of_all_offers_once_it_has_settled() {
    let mut rig = Rig::new();
    let mut ranks = [0, 1].map(|rank| rig.join("job", rank, 2));
    rig.offer(&ranks[0], terms(1432, 64, 1));
    rig.wait(5 * SETTLE);
    rig.offer(&ranks[1], terms(8000, 32, 1));
    rig.wait(SETTLE - 1);
    assert!(matches!(ranks[0].news(), Some(News::Admitted(_))));
    rig.wait(1);
    assert_eq!(ranks.each_mut().map(Rank::terms), [terms(1432, 32, 1); 2]);
    let layout = rig.cores.jobs[&ranks[0].ticket.job].layout;
    assert_eq!(layout, Some(Layout { payload: 1432, slots: 32 }));
}

#[test]
fn a_roce_job_after_the_last_that_fits_is_refused_until_one_ends() {
    let mut rig = Rig::new();
    let ranks: Vec<_> = (0..MAX_NAMED_JOBS).map(|job| rig.join(&job.to_string(), 0, 2)).collect();
    let specs = rig.cores.jobs.values();
    assert_eq!(specs.clone().map(|spec| spec.key).collect::<BTreeSet<_>>().len(), 256);
    assert_eq!(specs.map(|spec| spec.partition).collect::<BTreeSet<_>>().len(), 256);
    assert_eq!(rig.refusal(&Claim { roce: true, ..claim("more", 0, 2) }).kind, RefusalKind::Full);
    rig.join("7", 1, 2);

    let old = rig.cores.jobs[&ranks[100].ticket.job].clone();
    rig.lose(&ranks[100], Loss::Closed);
    let id = rig.join("more", 0, 2).ticket.job;
    assert_eq!(id, ranks[100].ticket.job);
    assert!(rig.cores.jobs[&id].key != old.key && rig.cores.jobs[&id].partition != old.partition);
}

#[test]
fn a_window_is_cut_to_a_jobs_memory() {
    let payload = payload_within(MTU);
    for workers in [1, 8, 128] {
        let mut ranks = Rig::new().form(false, &vec![terms(payload, MAX_SLOTS, 1); workers]);
        let fitting = MAX_JOB_MEMORY / Layout::bytes_per_slot(payload, workers as u8);
        assert_eq!(ranks[0].terms(), terms(payload, fitting, 1));

        let mut ranks = Rig::new().form(true, &vec![terms(4096, MAX_SLOTS, 1024); workers]);
        let Terms { window, packets_per_message: packets, .. } = ranks[0].terms();
        assert!(packets.is_power_of_two() && window >= packets && window % packets == 0);
        assert!(window as usize * 2 * 4096 <= MAX_JOB_MEMORY);
    }
}

#[test]
fn a_bad_offer_sends_only_its_rank_away() {
    let too_long = payload_within(MTU) + 8;
    for (roce, terms, first_qpn, words) in [
        (false, None, 0, "a window has"),
        (false, Some(terms(128, MAX_SLOTS + 1, 1)), 0, "a window has"),
        (false, Some(terms(120, 8, 1)), 0, "a payload is"),
        (false, Some(terms(132, 8, 1)), 0, "a payload is"),
        (false, Some(terms(too_long, 8, 1)), 0, "a payload is"),
        (false, Some(terms(128, 8, 0)), 0, "only RoCE"),
        (true, Some(terms(1432, 8, 1)), 0, "no payload of"),
        (true, Some(terms(128, 8, 0)), 0, "power-of-two"),
        (true, Some(terms(128, 8, 3)), 0, "power-of-two"),
        (true, Some(terms(128, 8, u32::MAX)), 0, "power-of-two"),
        (true, Some(terms(128, 8, 16)), 0, "no QPNs"),
        (true, Some(terms(128, 8, 1)), 0xff_fffc, "24 bits"),
    ] {
        let mut rig = Rig::new();
        let [mut good, mut bad] = [0, 1]
            .map(|rank| rig.claim_on(PORT, &Claim { roce, ..claim("job", rank, 2) }).unwrap());
        let offer = Offer { terms, first_qpn, ..Offer::default() };
        rig.step(&bad, Step::Offer(offer));
        bad.assert_ended(words);
        rig.wait(SECOND);
        assert!(matches!(good.news(), Some(News::Awaited(it)) if it.text.contains(words)));
    }
}

#[test]
fn a_bad_claim_is_refused_and_makes_no_job() {
    let (mut rig, longest) = (Rig::new(), "é".repeat(MAX_JOB_NAME_LEN / 2));
    for name in ["", "a\nb", "\x1b[2J", &format!("{longest}e")] {
        assert_eq!(rig.refusal(&claim(name, 0, 1)).kind, RefusalKind::Invalid, "{name:?}");
    }
    for (rank, workers) in [(0, 0), (2, 2), (256, 2), (0, 129), (0, 257)] {
        rig.refusal(&claim("job", rank, workers));
    }
    assert!(rig.cores.jobs.is_empty());
    rig.join(&longest, 127, 128);
}

#[test]
fn a_name_brings_ranks_together_on_one_port_and_only_until_they_have_met() {
    let mut rig = Rig::new();
    let mut running = rig.form(false, &[terms(128, 8, 1); 2]);
    rig.admit(&Claim { nonce: 7, ..claim("job", 0, 2) });
    rig.join("Job", 0, 2);
    rig.claim_on(PORT + 1, &claim("job", 0, 2)).unwrap();
    assert_eq!(rig.cores.jobs.len(), 4);
    running[0].terms();
}

#[test]
fn a_claim_that_disagrees_with_the_forming_job_is_refused_and_ends_nothing() {
    let mut rig = Rig::new();
    let first = rig.join("job", 0, 2);
    assert!(rig.refusal(&claim("job", 0, 3)).text.contains("3 workers"));
    assert!(rig.refusal(&Claim { roce: true, ..claim("job", 1, 2) }).text.contains("RoCE"));
    assert_eq!(rig.join("job", 1, 2).ticket.job, first.ticket.job);
}

#[test]
fn a_claim_in_another_version_is_told_both_versions() {
    let refusal = Rig::new().refusal(&Claim { native_version: 0, ..claim("job", 0, 2) }).text;
    let daemon = format!("daemon version {}", native::VERSION);
    assert!(refusal.contains("speaks version 0") && refusal.contains(&daemon), "{refusal}");
}

#[test]
fn a_rank_that_is_claimed_twice_fails_the_job_and_all_get_both_addresses() {
    let mut rig = Rig::new();
    let ranks = [0, 1].map(|rank| rig.join("job", rank, 3));
    let both = "from 198.18.0.1:2 and from 198.18.0.1:3";
    assert!(rig.refusal(&Claim { nonce: 7, ..claim("job", 1, 3) }).text.contains(both));
    ranks.into_iter().for_each(|mut rank| rank.assert_ended(both));
    assert!(rig.cores.jobs.is_empty());
}

#[test]
fn the_ticket_and_the_offer_of_a_rank_that_left_do_not_count_for_its_successor() {
    let (mut rig, offer) = (Rig::new(), terms(128, 8, 1));
    let [mut stayer, old] = [0, 1].map(|rank| rig.join("job", rank, 2));
    [&stayer, &old].into_iter().for_each(|rank| rig.offer(rank, offer));
    rig.lose(&old, Loss::Closed);
    let new = rig.admit(&Claim { nonce: 7, ..claim("job", 1, 2) });
    rig.offer(&old, offer);
    rig.lose(&old, Loss::Closed);
    rig.wait(SECOND);
    let text = "rank 1 to find a way for packets";
    assert!(matches!(stayer.news(), Some(News::Awaited(it)) if it.text == text));
    rig.offer(&new, offer);
    rig.wait(SETTLE);
    assert_eq!(stayer.terms(), offer);
}

#[test]
fn a_job_on_too_many_hosts_tells_all_ranks_that_it_is_over_a_limit() {
    let (mut rig, workers) = (Rig::new(), MAX_WORKERS as u32 + 1);
    let join = |rank| {
        let member =
            rig.claim_on(PORT, &Claim { embed: true, ..claim("job", rank, workers) }).unwrap();
        let embedding = Some(Embedding { host_id: rank.into(), location: None, ports: vec![1] });
        let offer = Offer { terms: Some(terms(128, 8, 1)), embedding, ..Offer::default() };
        rig.step(&member, Step::Offer(offer));
        member
    };
    let ranks: Vec<_> = (0..workers).map(join).collect();
    rig.wait(SETTLE);
    for mut rank in ranks {
        assert!(matches!(rank.news(), Some(News::Ended(it)) if it.is_over_limit));
    }

    let mut other = rig.join("job", 0, 2);
    rig.jobs.end(other.ticket.job, "it was reset", &mut rig.cores);
    assert!(matches!(other.news(), Some(News::Ended(it)) if !it.is_over_limit));
}

#[test]
fn an_introduced_job_forms_with_its_last_offer() {
    let (mut rig, offer) = (Rig::new(), terms(128, 8, 1));
    let introduced = |rank| Claim { is_introduced: true, ..claim("job", rank, 2) };
    let mut ranks = [0, 1].map(|rank| rig.claim_on(PORT, &introduced(rank)).unwrap());
    rig.offer(&ranks[0], offer);
    assert!(matches!(ranks[0].news(), Some(News::Admitted(_))));
    rig.offer(&ranks[1], offer);
    assert_eq!(ranks.each_mut().map(Rank::terms), [offer; 2]);
}

#[test]
fn a_rank_that_does_not_read_still_has_room_for_its_jobs_end() {
    let mut rig = Rig::new();
    let mut rank = rig.join("job", 0, 2);
    (0..100)
        .for_each(|probes| rig.jobs.report(rank.ticket, Report { probes, ..Report::default() }));
    rig.jobs.end(rank.ticket.job, "it was reset", &mut rig.cores);
    rank.assert_ended("it was reset");
}

#[test]
fn without_memory_a_roce_job_fails_and_a_udp_job_goes_on_without_the_share() {
    let mut rig = Rig::new();
    let [mut udp, mut roce] = [("udp", false), ("roce", true)]
        .map(|(name, roce)| rig.admit(&Claim { roce, ..claim(name, 0, 1) }));
    rig.cores.is_out_of_memory = true;
    assert_eq!(rig.refusal(&claim("other", 0, 1)).kind, RefusalKind::Full);
    [&udp, &roce].into_iter().for_each(|rank| rig.offer(rank, SMALL));
    roce.assert_ended("cannot map memory");
    let [.., News::Withdrawn(withdrawn), News::Formed(_)] = &udp.all_news()[..] else { panic!() };
    assert!(withdrawn.reason.contains("cannot map memory"));
    assert_eq!((rig.cores.jobs.len(), &*rig.only_job().name), (1, "udp"));
}

#[test]
fn a_process_that_claims_again_replaces_its_own_stream_and_offer() {
    let mut rig = Rig::new();
    let [mut other, old] = [0, 1].map(|rank| rig.join("job", rank, 2));
    rig.offer(&old, terms(128, 4, 1));
    let mut new = rig.join("job", 1, 2);
    assert!(old.channel.is_closed());
    rig.lose(&old, Loss::Closed);
    [&other, &new].into_iter().for_each(|rank| rig.offer(rank, SMALL));
    rig.wait(SETTLE);
    assert_eq!([other.terms(), new.terms()], [SMALL; 2]);
    assert_eq!(rig.cores.log, ["0 joined", "1 joined"]);
}
