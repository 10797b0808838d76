//! The echo on AF_XDP, which moves each descriptor from the receive ring to the transmit ring.

use super::{
    Binder, attach, load,
    socket::{RxRings, TX_BUFFERS, TxRings},
};
use crate::{
    Echo, OpenError, PortOptions, error::During, interface::Interface, interfaces::Interfaces, sys,
};

const BURST: usize = 64;

pub fn open(options: &PortOptions) -> Result<Echo, OpenError> {
    let interface = Interface::find_ethernet(&options.interface)?;
    let (sockets, program) = load(&options.filter)?;
    let interfaces = Interfaces::read().during("list the interfaces")?;
    let (attachment, why_generic) = attach(&program, &interfaces, &interface)?;
    let binder = Binder { interface: &interface, cores: 1, hardware_ring: 0 };
    let (_, mut bound) =
        binder.bind(why_generic, &mut interface.port_info("", 1, options.ring_size))?;
    let (RxRings { endpoint, mut fill, mut rx }, Some(TxRings { mut tx, mut completion, .. })) =
        bound.remove(0)
    else {
        unreachable!("the first queue transmits");
    };
    sockets.insert(0, &*endpoint).during("give the XDP filter its socket")?;

    Ok(Box::new(move || {
        let _filter = (&attachment, &sockets);
        let count = rx.available().min(BURST).min(TX_BUFFERS - tx.unconsumed());
        if count > 0 {
            (0..count).for_each(|_| tx.push(rx.pop()));
            rx.release();
            tx.submit();
        }
        // In copy mode each call sends only a few frames.
        for _ in 0..=count {
            if tx.unconsumed() == 0 {
                break;
            }
            sys::kick(&*endpoint).ok();
            (0..completion.available()).for_each(|_| fill.push(completion.pop()));
            completion.release();
            fill.submit();
        }
        count
    }))
}
