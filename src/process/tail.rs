//! The end of a program's output, for an error message.

use std::sync::{Arc, Mutex};

use tokio::io::{AsyncRead, AsyncReadExt};

use crate::system::lock;

const TAIL_BYTES: usize = 1000;

/// The end of what a program has written.
#[derive(Clone, Default)]
pub(crate) struct Tail(Arc<Mutex<Vec<u8>>>);

impl Tail {
    pub(crate) async fn follow(self, id: String, mut stream: impl AsyncRead + Unpin) {
        let mut chunk = [0; 4096];
        while let Ok(size @ 1..) = stream.read(&mut chunk).await {
            tracing::debug!(program = id, text = ?String::from_utf8_lossy(&chunk[..size]));
            let mut tail = lock(&self.0);
            tail.extend(&chunk[..size]);
            let excess = tail.len().saturating_sub(TAIL_BYTES);
            tail.drain(..excess);
        }
    }

    /// The end of a sentence.
    pub(crate) fn quoted(&self) -> String {
        let tail = lock(&self.0);
        // The first word may be the end of a secret, which nothing would know to mask.
        let start = tail.iter().position(|byte| tail.len() < TAIL_BYTES || byte.is_ascii_whitespace());
        match String::from_utf8_lossy(&tail[start.unwrap_or(tail.len())..]).trim() {
            "" => String::new(),
            text => format!("; it last wrote: {text}"),
        }
    }
}
