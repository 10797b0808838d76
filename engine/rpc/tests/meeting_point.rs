//! A meeting point on loopback, with as many ranks as a job can have.

use std::{net::TcpListener, time::Duration};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use swml_limits::MAX_RANKS;
use swml_proto::{
    Claim, DescribeRequest, JobNews, JoinStep, job_news::News, jobs_client::JobsClient,
    join_step::Step, switch_client::SwitchClient,
};
use swml_rpc::serve_meeting_point;
use swml_wire::native;
use tokio::{
    task::JoinSet,
    time::{Instant, timeout},
};
use tokio_stream::{StreamExt, once, pending};
use tonic::{Streaming, transport::Endpoint};

/// As a worker does, a rank that was too slow to speak and has been closed connects again.
async fn claim(endpoint: Endpoint, rank: u32) -> Streaming<JobNews> {
    let channel = endpoint.connect_lazy();
    while SwitchClient::new(channel.clone()).describe(DescribeRequest {}).await.is_err() {}
    let claim = Claim {
        name: "job".into(),
        rank,
        num_workers: MAX_RANKS as u32,
        embed: true,
        native_version: native::VERSION,
        ..Claim::default()
    };
    let steps = once(JoinStep { step: Some(Step::Claim(claim)) }).chain(pending());
    let mut news = JobsClient::new(channel).join(steps).await.unwrap().into_inner();
    assert!(matches!(news.message().await, Ok(Some(JobNews { news: Some(News::Admitted(_)) }))));
    news
}

#[tokio::test]
async fn more_ranks_than_handshakes_may_connect_at_once() {
    // Both ends of each connection are in this process.
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, 2 * MAX_RANKS as u64 + 64, hard).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = Endpoint::new(format!("http://{}", listener.local_addr().unwrap())).unwrap();
    let all_are_admitted = async {
        let ranks: JoinSet<_> =
            (0..MAX_RANKS as u32).map(|rank| claim(endpoint.clone(), rank)).collect();
        timeout(Duration::from_secs(60), ranks.join_all()).await.unwrap();
    };
    serve_meeting_point(listener, "job".into(), String::new(), 1, |_| Ok(()), all_are_admitted)
        .await;
}

#[tokio::test(start_paused = true)]
async fn without_a_job_it_stops_at_once() {
    let (listener, start) = (TcpListener::bind("127.0.0.1:0").unwrap(), Instant::now());
    serve_meeting_point(listener, "job".into(), String::new(), 1, |_| Ok(()), async {}).await;
    assert_eq!(start.elapsed(), Duration::ZERO);
}
