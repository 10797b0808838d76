//! The Helm chart and the Indexed Job of `config/kubernetes`, on real pods.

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
    // The name gets a daemon's address a moment after its pod is ready.
    cluster.wait_until("test $(getent hosts swml.default.svc.cluster.local | wc -l) = 2");

    run_the_indexed_job(&cluster, &daemons);
    check_the_token(&cluster);
    delete_a_pod_that_has_a_job(&cluster);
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

/// A job of one rank on the node itself, which lasts for as long as a test may wait.
const LONE_RANK: &str = "swml allreduce --controller swml-0.swml.default.svc.cluster.local \
                         --rank 0 --workers 1 --elements 1000 --delay 100 --iterations 3000";
const TOKEN: &str = "kubectl get secret swml --output 'jsonpath={.data.token}' | base64 --decode";

fn check_the_token(cluster: &Sandbox) {
    cluster.try_sh(LONE_RANK).failure(&["needs a token"]);
    let token = cluster.sh(TOKEN);
    cluster.sh(&format!("helm upgrade swml config/chart {VALUES}"));
    assert_eq!(cluster.sh(TOKEN), token);
}

fn delete_a_pod_that_has_a_job(cluster: &Sandbox) {
    let script = format!("export SWML_TOKEN=$({TOKEN}); echo $$ >rank.pid; exec {LONE_RANK}");
    let mut rank = Process::spawn(cluster.command(&script));
    wait_for_within(PATIENCE, "the job to form", || rank.stdout().contains("rank 0").then_some(()));
    cluster.sh("kubectl delete pod swml-0 --wait=false
                kubectl wait pod swml-0 --for condition=Ready=false --timeout 4m");
    let pod = cluster.try_sh("kubectl get pod swml-0 --output json").json();
    assert_eq!(pod["metadata"]["deletionGracePeriodSeconds"], 610);
    cluster.sh("kubectl exec swml-0 -- swml show jobs");
    assert!(rank.is_running());

    cluster.sh("kill $(cat rank.pid)");
    let uid = &pod["metadata"]["uid"];
    cluster.wait_until(&format!("kubectl get pods --output json >pods && ! grep {uid} pods"));
}
