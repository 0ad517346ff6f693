//! A handshake that any gateway can go on with.
//!
//! Whenever a record has come, a fresh rustls connection is given all of them from the first. Its [`Tape`] makes it say
//! the same as before, which is left out. So a successor does nothing that its predecessor would not have done.

use anyhow::{Context, Result, bail, ensure};
use rustls::{ContentType, ServerConnection};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::certificate::Configs;
use super::keys::Keys;
use super::records::Records;
use super::tape::Tape;
use super::whole_record_bytes;

// These bound the memory and the repetitions. A client with post-quantum keys sends about 2 KiB in 3 records.
const BYTES_MAX: usize = 32 << 10;
const RECORDS_MAX: usize = 32;

const NOT_TLS: &[u8] = b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n\
    {\"error\":{\"message\":\"this port takes TLS only; use https:// in the URL\",\
    \"type\":\"invalid_request_error\",\"param\":null,\"code\":\"tls_required\"}}\n";

#[derive(Default, Serialize, Deserialize)]
pub struct Handshake {
    tape: Tape,
    heard_records: usize,
    said_bytes: usize,
    said_digest: [u8; 32],
}

impl Handshake {
    /// `held` is all that the client has sent. At the handshake's end, only what follows it is left there.
    /// There may be an `answer` to an error too.
    pub fn advance(
        &mut self,
        held: &mut Vec<u8>,
        configs: Option<&Configs>,
        answer: &mut Vec<u8>,
    ) -> Result<Option<Records>> {
        if held.first().is_some_and(|&kind| ContentType::from(kind) != ContentType::Handshake) {
            answer.extend(NOT_TLS);
            bail!("the client does not speak TLS");
        }
        let (records, rest) = first_records(held);
        let is_too_long = held.len() > BYTES_MAX || records.len() == RECORDS_MAX || whole_record_bytes(rest).is_err();
        if records.len() > self.heard_records
            && let Some((config, is_for_front)) = configs.context("there is no certificate")?.choose(&records)
        {
            self.heard_records = records.len();
            let mut connection = ServerConnection::new(config)?;
            let (heard_bytes, secrets) = self.tape.play(|| hear(&mut connection, &records));
            *answer = self.news(&mut connection)?;
            let heard_bytes = heard_bytes?;
            if !connection.is_handshaking() {
                held.drain(..heard_bytes);
                let (extracted, [clients, ours]) = (connection.dangerous_extract_secrets()?, secrets);
                let mut records = Records::new(Keys::new(extracted.rx, clients)?, Keys::new(extracted.tx, ours)?);
                records.is_with_front = is_for_front;
                return Ok(Some(records));
            }
        }
        ensure!(!is_too_long, "it is too long");
        Ok(None)
    }

    /// What the connection says beyond what has been said.
    fn news(&mut self, connection: &mut ServerConnection) -> Result<Vec<u8>> {
        let mut said = Vec::new();
        while connection.wants_write() {
            connection.write_tls(&mut said)?;
        }
        // With another certificate, say, the same nonces would have sealed other records. None of those may leave.
        let is_same = |repeated: &[u8]| repeated.is_empty() || Sha256::digest(repeated)[..] == self.said_digest;
        ensure!(said.get(..self.said_bytes).is_some_and(is_same), "another gateway has begun it differently");
        let news = said[self.said_bytes..].to_vec();
        (self.said_bytes, self.said_digest) = (said.len(), Sha256::digest(&said).into());
        Ok(news)
    }
}

/// With what follows them.
fn first_records(mut input: &[u8]) -> (Vec<&[u8]>, &[u8]) {
    let mut records = Vec::new();
    while records.len() < RECORDS_MAX
        && let Ok(Some(bytes)) = whole_record_bytes(input)
    {
        records.extend(input.split_off(..bytes));
    }
    (records, input)
}

/// Stops at the handshake's end, so that rustls keeps nothing of a request. Says how many bytes that took.
fn hear(connection: &mut ServerConnection, records: &[&[u8]]) -> Result<usize> {
    let mut heard_bytes = 0;
    for mut record in records.iter().copied() {
        heard_bytes += record.len();
        while !record.is_empty() {
            ensure!(connection.read_tls(&mut record)? > 0, "the client has closed");
            connection.process_new_packets()?;
        }
        if !connection.is_handshaking() {
            break;
        }
    }
    Ok(heard_bytes)
}
