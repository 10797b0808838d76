//! Daemons that answer, and cannot serve the job.

use swml_limits::MAX_NAMED_JOBS;
use swml_proto::{
    DEFAULT_PORT, DescribeRequest, DescribeResponse,
    switch_server::{Switch, SwitchServer},
};
use swml_tests::{Job, Lan, Station, require_root};
use swml_wire::native::VERSION;
use swml_worker::{Options, Worker};
use tokio::runtime;
use tonic::{Request, Response, Status, transport::Server};

/// All that a worker gets to see of the next release.
struct NextVersion;

#[tonic::async_trait]
impl Switch for NextVersion {
    async fn describe(
        &self,
        _: Request<DescribeRequest>,
    ) -> Result<Response<DescribeResponse>, Status> {
        let native_version = VERSION + 1;
        Ok(Response::new(DescribeResponse { native_version, instance: 1, ..Default::default() }))
    }
}

#[test]
fn a_daemon_of_another_version_is_left_out_until_it_is_replaced() {
    require_root!();
    let lan = Lan::new(4);
    let [upgraded, _steady] = [2, 3].map(|host| lan.serve_on(host));
    let mut running = Job::start(&lan, &[0, 1], &[2, 3], "--introduced");
    running.wait_until_on(&[2, 3]);
    drop(upgraded);
    lan.workers[2].enter();
    let runtime = runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let server = std::thread::spawn(move || {
        let server = Server::builder().add_service(SwitchServer::new(NextVersion));
        runtime.spawn(server.serve((Station::worker(2).ip, DEFAULT_PORT).into()));
        runtime.block_on(stopped).ok();
    });

    let mut jobs = [running, Job::start(&lan, &[0, 1], &[2, 3], "--introduced")];
    let version = format!("the daemon version {}", VERSION + 1);
    for job in &mut jobs {
        job.wait_until_on(&[3]);
        job.wait_for_warning(&["a daemon is left out", "198.18.0.3:50099", &version]);
    }
    drop(stop);
    server.join().unwrap();
    let _replaced = lan.serve_on(2);
    for mut job in jobs {
        job.wait_until_on(&[2, 3]);
        job.finish();
    }
}

#[test]
fn a_job_runs_without_a_full_daemon_until_that_has_a_place() {
    require_root!();
    let lan = Lan::new(4);
    let _daemons = [2, 3].map(|host| lan.serve_on(host));
    lan.workers[0].enter();
    let mut options = Options::new("198.18.0.3", 0, 1);
    (options.window, options.threads) = (Some(1), Some(1));
    let mut tenants = Vec::from_iter((0..MAX_NAMED_JOBS).map(|_| Worker::join(&options).unwrap()));

    let mut jobs = [
        (Job::start(&lan, &[0, 1], &[2, 3], "--introduced"), vec![3]),
        (Job::start(&lan, &[0, 1], &[2], "SWML_EMBED=1"), vec![0, 1]),
    ];
    for (job, shares) in &mut jobs {
        job.wait_until_on(shares);
        job.wait_for_warning(&["a daemon is left out", "198.18.0.3:50099", "which is its limit"]);
    }
    tenants.truncate(MAX_NAMED_JOBS - jobs.len());
    for (job, shares) in &mut jobs {
        job.wait_until_on(&[&shares[..], &[2]].concat());
    }
    jobs.iter_mut().for_each(|(job, _)| job.finish());
}
