//! Joins the generator's ranks in the native protocol.

use std::{
    any::Any,
    net::{IpAddr, Ipv4Addr},
};

use anyhow::{Context, Result, bail};
use swml_proto::{
    Claim, DescribeRequest, JoinStep, Offer, Terms, job_news::News, jobs_client::JobsClient,
    join_step::Step, switch_client::SwitchClient,
};
use swml_wire::{MacAddr, native};
use tokio_stream::{StreamExt, iter, pending};

use super::{Format, Job};

/// The ranks' streams. The job ends when they are dropped.
pub type Streams = Box<dyn Any + Send>;

/// Forms `job` and gives it its key. Returns the switch's addresses too.
pub fn join(job: &mut Job, controller: &str, ip: Ipv4Addr) -> Result<(MacAddr, Ipv4Addr, Streams)> {
    let (payload, url) = (job.format.payload(), format!("http://{controller}"));
    let (window, packets_per_message, threads) = (job.slots.into(), 1, 1);
    let terms =
        Terms { payload: payload as u32, window, packets_per_message, threads, ..Terms::default() };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (switch, streams) = runtime.block_on(async {
        let switch = SwitchClient::connect(url.clone()).await?.describe(DescribeRequest {}).await?;
        let (mut client, mut streams) = (JobsClient::connect(url).await?, Vec::new());
        for rank in 0..job.workers.into() {
            let claim = Claim {
                name: "load".into(),
                rank,
                num_workers: job.workers.into(),
                ip: Some(IpAddr::from(ip).into()),
                native_version: native::VERSION,
                is_introduced: true,
                nonce: fastrand::u64(..),
                timeout_seconds: 60,
                ..Claim::default()
            };
            let offer = Offer { terms: Some(terms), ..Offer::default() };
            let steps = [Step::Claim(claim), Step::Offer(offer)];
            let steps = iter(steps.map(|step| JoinStep { step: Some(step) })).chain(pending());
            streams.push(client.join(steps).await?.into_inner());
        }
        loop {
            match streams[0].message().await?.context("the controller has hung up")?.news {
                Some(News::Admitted(it)) => job.format = Format::Native { payload, key: it.key },
                Some(News::Formed(_)) => break Ok((switch.into_inner(), streams)),
                Some(News::Met(_) | News::Awaited(_)) => {}
                other => bail!("the job has not formed: {other:?}"),
            }
        }
    })?;
    // Nothing polls the runtime from here on, since the kernel keeps the connection alive.
    Ok((MacAddr::from_u64(switch.mac), switch.ipv4.into(), Box::new((streams, runtime))))
}
