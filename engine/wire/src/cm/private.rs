//! What swml puts in the CM's private data. `docs/tofino/roce.md` describes it for workers' authors.
//!
//! A structure opens with "SWML" and a version byte. Text stands alone and ends with a NUL.

use super::layout::layouts;
use crate::put;

pub const VERSION: u8 = 1;
const PREAMBLE: [u8; 5] = [b'S', b'W', b'M', b'L', VERSION];

layouts! {
    /// A REQ carries this: the place in a job that a queue pair asks for.
    pub struct Join {
        /// Bytes of values in a packet. 0 means the path MTU, or the message size if that is less.
        packet_size: u16 = 6,
        /// Names one launch. All of its ranks give the same id, and a new id replaces it.
        job_id: u64 = 8,
        rank: u16 = 16,
        workers: u16 = 18,
        queue: u16 = 20,
        queues: u16 = 22,
        /// Lets the switch write results into the worker's memory.
        rkey: u32 = 24,
        /// The length of a message in bytes.
        message_size: u32 = 28,
    }

    /// A REP carries this: how to use the queue pair.
    pub struct Grant {
        packet_size: u16 = 6,
        /// The queue's messages carry the rkey `first_slot << 1 | set`.
        first_slot: u32 = 8,
        /// There is one slot for each packet of a message.
        slots: u32 = 12,
    }

    /// A SIDR_REP carries this: the most that a job may ask for.
    pub struct Limits {
        packet_size: u16 = 6,
        workers: u32 = 8,
        slots: u32 = 12,
    }
}

/// Why private data cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotSwml {
    #[error(
        "the private data does not start with \"SWML\": see docs/tofino/roce.md for its format"
    )]
    Magic,
    #[error("the private data has version {0}, and this daemon reads version {VERSION}")]
    Version(u8),
}

macro_rules! private_data {
    ($($name:ident in $len:literal),*) => {$(
        impl $name {
            pub fn parse(private_data: &[u8; $len]) -> Result<Self, NotSwml> {
                match *private_data {
                    [b'S', b'W', b'M', b'L', VERSION, ..] => Ok(Self::read(private_data)),
                    [b'S', b'W', b'M', b'L', version, ..] => Err(NotSwml::Version(version)),
                    _ => Err(NotSwml::Magic),
                }
            }

            pub fn to_bytes(&self) -> [u8; $len] {
                let mut private_data = [0; $len];
                put(&mut private_data, 0, PREAMBLE);
                self.write(&mut private_data);
                private_data
            }
        }
    )*};
}

private_data!(Join in 56, Grant in 196, Limits in 136);

/// Returns as much of `message` as fits, as a C string.
pub fn text<const N: usize>(message: &str) -> [u8; N] {
    let len = message.floor_char_boundary(N - 1);
    let mut private_data = [0; N];
    private_data[..len].copy_from_slice(&message.as_bytes()[..len]);
    private_data
}

pub fn read_text(private_data: &[u8]) -> String {
    let len = private_data.iter().position(|&byte| byte == 0).unwrap_or(private_data.len());
    String::from_utf8_lossy(&private_data[..len]).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_join_has_the_documented_bytes() {
        let join = Join {
            packet_size: 0x0400,
            job_id: 0x0102_0304_0506_0708,
            rank: 9,
            workers: 10,
            queue: 11,
            queues: 12,
            rkey: 0x0d0e_0f10,
            message_size: 0x1000,
        };
        let mut bytes = join.to_bytes();
        assert_eq!(bytes[..16], *b"SWML\x01\0\x04\0\x01\x02\x03\x04\x05\x06\x07\x08");
        assert_eq!(bytes[16..32], [0, 9, 0, 10, 0, 11, 0, 12, 13, 14, 15, 16, 0, 0, 0x10, 0]);
        assert_eq!(Join::parse(&bytes), Ok(join));
        bytes[4] = 2;
        assert_eq!(Join::parse(&bytes), Err(NotSwml::Version(2)));
        assert_eq!(Join::parse(&[0; 56]), Err(NotSwml::Magic));
    }

    #[test]
    fn long_text_is_cut_between_characters_and_keeps_its_nul() {
        assert_eq!(text::<4>("abcdef"), *b"abc\0");
        assert_eq!(read_text(&text::<4>("abé")), "ab");
    }
}
