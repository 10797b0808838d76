//! Lends pieces of a call's memory to other threads.
//!
//! Those threads outlive the call, so the compiler cannot check their borrows. In its place, the
//! call cannot end, even by a panic, until every piece has been dropped.

#![allow(unsafe_code)]

use std::{
    ptr,
    sync::mpsc::{self, Receiver, Sender, TryRecvError},
};

use swml_wire::native::Operation;

use crate::{Canceller, Error, tensor::Tensor};

/// Consecutive values of a call.
struct Piece {
    operation: Operation,
    input: Option<*const [u8]>,
    output: *mut [u8],
    /// Nothing is sent on it. The loan sees when the last of them is dropped.
    _receipt: Option<Sender<()>>,
}

// SAFETY: a piece stands for a shared and an exclusive reference to bytes.
unsafe impl Send for Piece {}

impl Tensor for Piece {
    fn operation(&mut self) -> Result<Operation, Error> {
        Ok(self.operation)
    }

    #[inline]
    fn buffers(&mut self) -> (Option<&[u8]>, &mut [u8]) {
        // SAFETY: the loan keeps the call alive and untouched for as long as the piece exists, and
        // no two pieces have the same output.
        unsafe { (self.input.map(|input| &*input), &mut *self.output) }
    }

    fn finish(self: Box<Self>, _: Result<(), Error>) {}
}

/// A call of which only the first piece can be reached.
struct Loan<'a> {
    /// This is dropped before `call`.
    borrowers: Borrowers,
    call: Box<dyn Tensor + 'a>,
    first: Option<Piece>,
}

struct Borrowers {
    receipts: Receiver<()>,
    threads: Vec<Canceller>,
}

impl Drop for Borrowers {
    fn drop(&mut self) {
        if self.receipts.try_recv() == Err(TryRecvError::Empty) {
            self.threads.iter().for_each(Canceller::cancel);
            self.receipts.recv().ok();
        }
    }
}

impl Tensor for Loan<'_> {
    fn operation(&mut self) -> Result<Operation, Error> {
        self.first.as_mut().expect("the call has been cut").operation()
    }

    #[inline]
    fn buffers(&mut self) -> (Option<&[u8]>, &mut [u8]) {
        self.first.as_mut().expect("the call has been cut").buffers()
    }

    fn finish(self: Box<Self>, outcome: Result<(), Error>) {
        drop(self.borrowers);
        self.call.finish(outcome);
    }
}

/// Cuts `call` at each of `starts`, which rise and count bytes as they are on the wire. Returns
/// what stands for the call and has the first piece, and the other pieces. If the call ends early,
/// `threads` are cancelled, and must then drop those.
pub fn lend<'a>(
    call: Box<dyn Tensor + 'a>,
    operation: Operation,
    starts: &[usize],
    threads: Vec<Canceller>,
) -> (Box<dyn Tensor + 'a>, Vec<Box<dyn Tensor>>) {
    let (receipt, receipts) = mpsc::channel();
    // The call is put in its place first, since moving it would end the borrows below.
    let mut loan = Box::new(Loan { borrowers: Borrowers { receipts, threads }, call, first: None });
    let (mut input, mut output) = loan.call.buffers();
    let widening = output.len() / operation.wire_len() as usize;
    let mut split_off = |start: usize, _receipt| {
        let (rest, expectation) = (start * widening.., "a piece starts inside its call");
        let input = input.as_mut().map(|it| it.split_off(rest.clone()).expect(expectation));
        let output = output.split_off_mut(rest).expect(expectation);
        Piece { operation, input: input.map(ptr::from_ref), output, _receipt }
    };
    let others = starts.iter().rev().map(|&start| split_off(start, Some(receipt.clone())));
    let mut others: Vec<_> = others.map(|piece| Box::new(piece) as _).collect();
    others.reverse();
    loan.first = Some(split_off(0, None));
    (loan, others)
}

#[cfg(test)]
mod tests {
    use std::{thread, time::Duration};

    use super::*;
    use crate::{Op, call::Pending, interrupts::Interrupts};

    #[test]
    fn a_call_that_ends_early_cancels_its_borrowers_and_waits_for_them() {
        let endings: [fn(Box<dyn Tensor + '_>); 2] =
            [|call| call.finish(Err(Error::Cancelled)), |call| drop(call)];
        for end in endings {
            let (mut values, interrupts) = ([0_i32; 3], Interrupts::new(false).unwrap());
            let (mut call, _) = Pending::new(&mut values[..], |it| (None, it), Op::Sum.into());
            let operation = call.operation().unwrap();
            let (loan, mut pieces) =
                lend(call, operation, &[4, 8], vec![Canceller(interrupts.clone())]);
            let borrower = thread::spawn(move || {
                crate::idle::sleep(&interrupts, Vec::new(), None).unwrap();
                thread::sleep(Duration::from_millis(50));
                pieces.iter_mut().zip(1..).for_each(|(piece, byte)| piece.buffers().1[0] = byte);
            });
            end(loan);
            assert_eq!(values, [0, 1, 2]);
            borrower.join().unwrap();
        }
    }
}
