//! Frames that a port delivers together.

/// Some frames, in the order of their arrival.
pub enum Burst<'a> {
    Frames(&'a [&'a [u8]]),
    /// Frames that differ only in their payloads, as GRO merges them: one frame, and behind it the
    /// payloads of the others. `payload_len` is above 0.
    Merged {
        bytes: &'a mut [u8],
        headers_len: usize,
        payload_len: usize,
    },
}

impl Burst<'_> {
    /// The frames that are left, and their bytes.
    #[inline]
    pub fn size(&self) -> (usize, usize) {
        match *self {
            Self::Frames(frames) => (frames.len(), frames.iter().map(|frame| frame.len()).sum()),
            Self::Merged { ref bytes, headers_len, payload_len } => {
                let count = (bytes.len() - headers_len) / payload_len;
                (count, count * (headers_len + payload_len))
            }
        }
    }

    #[inline(always)]
    pub fn first(&self) -> Option<&[u8]> {
        match self {
            Self::Frames(frames) => frames.first().copied(),
            Self::Merged { bytes, headers_len, payload_len } => {
                bytes.get(..headers_len + payload_len)
            }
        }
    }

    /// Moves past `count` frames, which it may overwrite.
    #[inline(always)]
    pub fn advance(&mut self, count: usize) {
        match self {
            Self::Frames(frames) => *frames = &frames[count..],
            Self::Merged { bytes, headers_len, payload_len } => {
                let start = count * *payload_len;
                bytes.copy_within(..*headers_len, start);
                *bytes = &mut std::mem::take(bytes)[start..];
            }
        }
    }

    #[inline]
    pub fn for_each(mut self, mut take: impl FnMut(&[u8])) {
        while let Some(frame) = self.first() {
            take(frame);
            self.advance(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merged_payloads_each_get_the_headers() {
        let mut bytes = *b"HEAD:aabbccdd";
        let mut burst = Burst::Merged { bytes: &mut bytes, headers_len: 5, payload_len: 2 };
        assert_eq!(burst.size(), (4, 28));
        burst.advance(2);
        let mut frames = Vec::new();
        burst.for_each(|frame| frames.push(frame.to_vec()));
        assert_eq!(frames, [b"HEAD:cc", b"HEAD:dd"]);
    }
}
