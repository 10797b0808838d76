//! Any bytes as a line on the admin socket. A request that is accepted must be safe to carry out.
#![no_main]

use libfuzzer_sys::fuzz_target;
use swml_admin::Request;

fuzz_target!(|line: &[u8]| {
    let Ok(request) = Request::parse(line) else { return };
    match &request {
        Request::SetAddress { mac, ip } => {
            assert!(!mac.is_multicast() && mac.to_u64() != 0);
            assert!(
                !(ip.is_unspecified() || ip.is_multicast() || *ip == std::net::Ipv4Addr::BROADCAST)
            );
        }
        Request::SetLoss(loss) => {
            assert!([loss.ingress, loss.egress].iter().all(|p| (0.0..=1.0).contains(p)));
        }
        _ => {}
    }
    Request::parse(&serde_json::to_vec(&request).unwrap()).unwrap();
});
