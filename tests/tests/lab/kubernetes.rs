//! The Helm chart and the Indexed Job of `config/kubernetes`, on real pods.

use std::time::Duration;

use serde_json::Value;
use swml_tests::{Process, has_program, prepared, require_root, wait_for_within};

use crate::{
    sandbox::{CONFIG, PATIENCE, Sandbox},
    shares::{assert_daemon_reduced, assert_ranks_used},
};

/// The pods are in no private range, and the one node has too few CPUs to reserve any.
const VALUES: &str = "--set 'settings.allow={198.18.0.0/15},resources=null'";

#[test]
fn a_job_is_spread_over_the_daemons_of_the_chart() {
    require_root!();
    if !["micromamba", "openssl", "busybox"].into_iter().all(has_program) {
        return;
    }
    let (kubernetes, containerd) = (prepared("kubernetes"), prepared("containerd"));
    let runtime = ["usr/bin", "usr/sbin", "usr/lib/cni"].map(|path| containerd.join(path));
    let cluster = Sandbox::start("kubernetes", &[&[kubernetes.join("bin")], &runtime[..]].concat());
    cluster.sh(&format!("cp -r '{CONFIG}/kubernetes' config"));

    // AF_XDP cannot run in a user namespace, but the API server can judge its values.
    cluster.sh("helm template swml config/chart --values config/af-xdp.yaml >af-xdp.yaml
                kubectl create --dry-run=server --filename af-xdp.yaml");

    cluster.sh("kubectl label namespace default pod-security.kubernetes.io/enforce=restricted");
    cluster.sh(&format!("helm install swml config/chart {VALUES} --wait --timeout 4m"));
    let daemons = cluster.sh("kubectl get pods --output 'jsonpath={.items[*].status.podIP}'");
    let daemons: Vec<_> = daemons.split(' ').collect();
    assert_eq!(daemons.len(), 2);
    // The name gets a daemon's address a moment after its pod has one.
    cluster.wait_until("test $(getent hosts swml.default.svc.cluster.local | wc -l) = 2");

    run_the_indexed_job(&cluster, &daemons);
    check_the_token(&cluster);
    replace_the_daemons_of_running_jobs(&cluster);
}

fn run_the_indexed_job(cluster: &Sandbox, daemons: &[&str]) {
    cluster.sh("kubectl apply --filename config/indexed-job.yaml");
    cluster.wait_until("kubectl get job allreduce --no-headers | grep -E 'Complete|Fail'");
    // A log has the rank's standard error too, between the lines of its report.
    let reports = cluster.sh("kubectl logs -l job-name=allreduce --tail=-1 | grep '^[{} ]'");
    for pod in ["swml-0", "swml-1"] {
        let metrics = format!("/api/v1/namespaces/default/pods/{pod}:9464/proxy/metrics");
        assert_daemon_reduced(&cluster.sh(&format!("kubectl get --raw {metrics}")));
    }
    assert_ranks_used(&reports, 4, daemons);
}

/// A job of one rank on the node itself, which has no share but the daemons.
const LONE_RANK: &str =
    "swml allreduce --controller swml.default.svc.cluster.local --rank 0 --workers 1";
/// These flags make a job last for as long as the test may.
const LASTING: [&str; 3] = ["--elements=100000", "--delay=100", "--iterations=30000"];
const TOKEN: &str = "kubectl get secret swml --output 'jsonpath={.data.token}' | base64 --decode";

fn check_the_token(cluster: &Sandbox) {
    cluster.try_sh(LONE_RANK).failure(&["needs a token"]);
    let token = cluster.sh(TOKEN);
    cluster.sh(&format!("helm upgrade swml config/chart {VALUES}"));
    assert_eq!(cluster.sh(TOKEN), token);
}

/// Well below the chart's drain, so only a daemon whose jobs have moved stops within it.
const HANDOVER: Duration = Duration::from_secs(40);

fn replace_the_daemons_of_running_jobs(cluster: &Sandbox) {
    // The Indexed Job, with two ranks.
    let flags = LASTING.join(", ");
    cluster.sh(&format!(
        r#"sed -E 's/name: allreduce/name: lasting/; s/: ("?)4/: \12/; s/--json/{flags}/' \
           config/indexed-job.yaml | kubectl apply --filename -"#
    ));
    let flags = LASTING.join(" ");
    let script = format!("export SWML_TOKEN=$({TOKEN}); echo $$ >pid; exec {LONE_RANK} {flags}");
    let mut lone_rank = Process::spawn(cluster.command(&script));
    let mut wait_for_sums = |pod: &str, jobs: usize| {
        let mut first = None;
        wait_for_within(PATIENCE, &format!("{jobs} jobs to sum on {pod}"), || {
            assert!(lone_rank.is_running(), "{}", lone_rank.log());
            let rounds = rounds_of_jobs(cluster, pod).filter(|it| it.len() == jobs)?;
            let first = first.get_or_insert(rounds.clone());
            rounds.iter().zip(first).all(|(now, first)| now > first).then_some(())
        });
    };
    ["swml-0", "swml-1"].into_iter().for_each(|pod| wait_for_sums(pod, 2));

    let old = uid_of(cluster, "swml-0");
    cluster.sh("kubectl rollout restart statefulset swml");
    wait_until_gone(cluster, &old);
    ["swml-0", "swml-1"].into_iter().for_each(|pod| wait_for_sums(pod, 2));

    cluster.sh("kubectl scale statefulset swml --replicas 3");
    wait_for_sums("swml-2", 2);
    let old = ["swml-1", "swml-2"].map(|pod| uid_of(cluster, pod));
    cluster.sh("kubectl scale statefulset swml --replicas 1");
    old.iter().for_each(|old| wait_until_gone(cluster, old));
    wait_for_sums("swml-0", 2);

    // The lone rank cannot move, and so keeps the last daemon. New jobs can still find its name.
    let old = uid_of(cluster, "swml-0");
    cluster.sh("kubectl delete pod swml-0 --wait=false
                kubectl wait pod swml-0 --for condition=Ready=false --timeout 4m
                getent hosts swml.default.svc.cluster.local");
    let pod = cluster.try_sh("kubectl get pod swml-0 --output json").json();
    assert_eq!(pod["metadata"]["deletionGracePeriodSeconds"], 70);
    wait_for_sums("swml-0", 1);
    cluster.sh("kill $(cat pid)");
    wait_until_gone(cluster, &old);
    // The other job has had no daemon at all for a while.
    wait_for_within(PATIENCE, "the Indexed Job to use the new pod", || {
        rounds_of_jobs(cluster, "swml-0")?.into_iter().find(|&rounds| rounds > 0)
    });
}

/// The rounds that `pod` has completed for each job that gives it a part, if it is running.
fn rounds_of_jobs(cluster: &Sandbox, pod: &str) -> Option<Vec<u64>> {
    let shown = cluster.try_sh(&format!("kubectl exec {pod} -- swml show jobs --json")).stdout;
    let jobs: Vec<Value> = serde_json::from_str(&shown).ok()?;
    let served = jobs.iter().filter(|job| job["share"].as_f64() > Some(0.0));
    served.map(|job| job["completed"].as_u64()).collect()
}

fn uid_of(cluster: &Sandbox, pod: &str) -> String {
    cluster.sh(&format!("kubectl get pod {pod} --output 'jsonpath={{.metadata.uid}}'"))
}

fn wait_until_gone(cluster: &Sandbox, uid: &str) {
    wait_for_within(HANDOVER, "the old pod to stop", || {
        (!cluster.sh("kubectl get pods --output json").contains(uid)).then_some(())
    });
}
