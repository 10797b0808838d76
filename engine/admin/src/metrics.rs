//! Writes a [`Status`] as Prometheus text.

use std::collections::BTreeMap;

use prometheus::{
    TextEncoder,
    proto::{Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType},
};
use swml_switch::{Latencies, Published};

use crate::report::{Core, Job, JobLabel, JobState, LinkState, Port, Status, Worker, seconds};

type Labels<'a> = [(&'a str, String)];

pub fn render(status: &Status) -> prometheus::Result<String> {
    let mut all = Families::default();
    all.gauge("uptime_seconds", "Time since the daemon started.", &[], status.uptime_seconds);
    for (verdict, &count) in &status.handled {
        let help = "Frames that were not dropped.";
        all.counter("frames", help, &[("verdict", verdict.clone())], count as f64);
    }
    for drops in &status.drops {
        let help = "Drops, by the reasons that swml show drops explains.";
        all.counter("drops", help, &[("reason", drops.reason.clone())], drops.count as f64);
    }
    status.ports.iter().for_each(|port| all.port(port));
    status.jobs.iter().for_each(|job| all.job(job));
    status.workers.iter().for_each(|worker| all.worker(worker));
    status.cores.iter().for_each(|core| all.core(core));
    TextEncoder.encode_to_string(&all.0.into_values().collect::<Vec<_>>())
}

#[derive(Default)]
struct Families(BTreeMap<String, MetricFamily>);

impl Families {
    fn port(&mut self, port: &Port) {
        let labels = &[("port", port.name.clone())];
        self.gauge("port_up", "1 if the link is up.", labels, (port.link == LinkState::Up).into());
        port.counters.list().for_each(|counter| self.declared("port", counter, labels));
    }

    fn job(&mut self, job: &Job) {
        let labels = &job_labels(&job.job);
        for (name, help, value) in [
            ("job_workers", "Ranks in the job.", job.workers),
            ("job_registered_workers", "Ranks that have registered.", job.registered),
            ("job_slots_used", "Slots that the job has touched.", job.slots_used),
            ("job_unfinished_slots", "Slots that wait for a rank.", job.unfinished_slots),
            ("job_stalled", "1 if the job is stalled.", (job.state == JobState::Stalled).into()),
        ] {
            self.gauge(name, help, labels, value as f64);
        }
        let help = "Time from a slot's first contribution to its last.";
        self.add("slot_completion_seconds", help, MetricType::HISTOGRAM, labels)
            .set_histogram(histogram(&job.latencies));
    }

    fn worker(&mut self, worker: &Worker) {
        let labels = &[job_labels(&worker.job), vec![("rank", worker.rank.to_string())]].concat();
        for (name, help, count) in [
            ("worker_rx_packets", "Packets from the rank.", worker.traffic.rx_packets),
            ("worker_tx_packets", "Results for the rank.", worker.traffic.tx_packets),
            ("worker_retransmissions", "Packets that it sent again.", worker.retransmissions),
            ("worker_queries", "Its questions about missing results.", worker.queries),
            ("worker_drops", "Its packets that were dropped.", worker.drops.values().sum()),
        ] {
            self.counter(name, help, labels, count as f64);
        }
        worker.totals.list().for_each(|counter| self.declared("worker", counter, labels));
    }

    fn core(&mut self, core: &Core) {
        let labels = &[("core", core.core.to_string())];
        for (name, help, value) in [
            ("core_handed_off", "Frames passed to other cores.", core.handed_off as f64),
            ("core_busy_seconds", "Time spent on frames.", core.busy_seconds),
        ] {
            self.counter(name, help, labels, value);
        }
        core.counters.list().for_each(|counter| self.declared("core", counter, labels));
    }

    /// Adds a counter of a port, a worker or a core, if its entry makes it a metric.
    fn declared(&mut self, owner: &str, counter: swml_switch::Counter, labels: &Labels<'_>) {
        let swml_switch::Counter { name, help, published, value } = counter;
        let metric = format!("{owner}_{name}");
        match published {
            Published::Indirectly | Published::Json | Published::Drop => {}
            Published::Metric => self.counter(&metric, help, labels, value as f64),
            Published::PortData | Published::PortErrors => {
                let help = format!("The sum of {name} over the port's events.");
                self.counter(&metric, &help, labels, value as f64);
            }
            Published::PortWait => {
                self.counter(&metric.replace("_ns", "_seconds"), help, labels, seconds(value));
            }
        }
    }

    fn counter(&mut self, name: &str, help: &str, labels: &Labels<'_>, value: f64) {
        let mut counter = Counter::default();
        counter.set_value(value);
        self.add(&format!("{name}_total"), help, MetricType::COUNTER, labels).set_counter(counter);
    }

    fn gauge(&mut self, name: &str, help: &str, labels: &Labels<'_>, value: f64) {
        let mut gauge = Gauge::default();
        gauge.set_value(value);
        self.add(name, help, MetricType::GAUGE, labels).set_gauge(gauge);
    }

    fn add(
        &mut self,
        name: &str,
        help: &str,
        kind: MetricType,
        labels: &Labels<'_>,
    ) -> &mut Metric {
        let family = self.0.entry(name.into()).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(format!("swml_{name}"));
            family.set_help(help.into());
            family.set_field_type(kind);
            family
        });
        let pairs = labels.iter().map(|(name, value)| {
            let mut pair = LabelPair::default();
            pair.set_name((*name).into());
            pair.set_value(value.clone());
            pair
        });
        family.mut_metric().push_mut(Metric::from_label(pairs.collect()))
    }
}

fn job_labels(job: &JobLabel) -> Vec<(&'static str, String)> {
    // Prometheus itself uses the label `job`.
    let mut labels = vec![("swml_job", job.port.to_string())];
    labels.extend(job.name.clone().map(|name| ("job_name", name)));
    labels.extend(job.id.map(|id| ("job_id", id.to_string())));
    labels
}

fn histogram(latencies: &Latencies) -> Histogram {
    let [bounded @ .., _] = &latencies.buckets;
    let mut so_far = 0;
    let buckets = bounded.iter().enumerate().map(|(index, count)| {
        so_far += count;
        let mut bucket = Bucket::default();
        bucket.set_upper_bound(seconds(Latencies::limit(index)));
        bucket.set_cumulative_count(so_far);
        bucket
    });
    let mut histogram = Histogram::default();
    histogram.set_bucket(buckets.collect());
    histogram.set_sample_count(latencies.buckets.iter().sum());
    histogram.set_sample_sum(seconds(latencies.total));
    histogram
}
