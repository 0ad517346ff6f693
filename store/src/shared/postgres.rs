//! One connection, on which every wait has an end.
//!
//! Each call is one statement and keeps no state in the session, so no lock is ever held across the network.

use std::error::Error as _;
use std::io;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::runtime::{self, Runtime};
use tokio_postgres::config::SslMode;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Row};

use super::{Address, tls};
use crate::{Error, Result};

/// For a connection, and for each statement.
pub const TIMEOUT: Duration = Duration::from_secs(5);
/// A schema's version is the number of these that it has had. Never change one that has been released: add another.
const MIGRATIONS: &[&str] = &[
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
    include_str!("migrations/3.sql"),
    include_str!("migrations/4.sql"),
];
/// The SQLSTATE classes of transient errors: a lost connection, a lack of resources, a shutdown or a start.
const TRANSIENT_CLASSES: [&str; 3] = ["08", "53", "57"];

pub struct Postgres {
    client: Option<Client>,
    driver: Option<Runtime>,
    pub timeout: Duration,
}

impl Postgres {
    /// It also brings the schema up to date.
    pub fn connect(address: &Address) -> Result<Self> {
        let driver = runtime::Builder::new_current_thread().enable_all().build()?;
        let mut this = Self { client: None, driver: Some(driver), timeout: TIMEOUT };
        let roots = match address.config.get_ssl_mode() {
            SslMode::Disable => Ok(Vec::new()),
            _ => tls::read_roots(address.roots.as_deref()),
        };
        let client = this.wait(async {
            let tls = tls::connector(roots.clone().unwrap_or_default());
            let (client, connection) = address.config.connect(tls).await?;
            tokio::spawn(connection);
            Ok(client)
        });
        // An unreadable file of roots matters only if the server has shown a certificate.
        this.client = Some(client.map_err(|error| match (error, roots) {
            (Error::Refusing(cause), Err(unreadable)) if cause.contains("peer certificate") => {
                Error::Refusing(format!("error performing TLS handshake: {unreadable}"))
            }
            (error, _) => error,
        })?);
        this.migrate()?;
        Ok(this)
    }

    /// Each row of a query, or of a statement with `RETURNING`, from an object with its columns' names.
    pub fn rows<T: DeserializeOwned>(&self, sql: &str, parameters: &[Option<&str>]) -> Result<Vec<T>> {
        let rows =
            self.run(&format!("WITH found AS ({sql}) SELECT row_to_json(found)::text FROM found"), parameters)?;
        rows.iter().map(|row| Ok(serde_json::from_str(row.get(0))?)).collect()
    }

    /// Parameters are text, for the statement to cast.
    pub fn run(&self, sql: &str, parameters: &[Option<&str>]) -> Result<Vec<Row>> {
        let parameters: Vec<_> = parameters.iter().map(|text| text.map(replace_nul)).collect();
        let typed: Vec<_> = parameters.iter().map(|text| (text as &(dyn ToSql + Sync), Type::TEXT)).collect();
        self.wait(self.client().query_typed(sql, &typed))
    }

    /// It fails if a newer standfast has migrated the schema.
    pub fn version(&self) -> Result<usize> {
        let found = self.run("SELECT max(version) FROM standfast.versions", &[])?;
        match found.first().and_then(|row| row.get::<_, Option<i32>>(0)).unwrap_or(0) as u32 {
            found if found as usize > MIGRATIONS.len() => Err(Error::TooNew { found, known: MIGRATIONS.len() }),
            found => Ok(found as usize),
        }
    }

    fn migrate(&self) -> Result<()> {
        let ask = |sql| Ok::<bool, Error>(self.run(sql, &[])?.first().is_some_and(|row| row.get(0)));
        let version =
            || if ask("SELECT to_regclass('standfast.versions') IS NOT NULL")? { self.version() } else { Ok(0) };
        for (migration, number) in MIGRATIONS.iter().zip(1..).skip(version()?) {
            // Any other would refuse some name, and so hold up every later bill.
            if !ask("SELECT current_setting('server_encoding') = 'UTF8'")? {
                return Err(Error::Refusing("its encoding must be UTF8".into()));
            }
            // One message is one transaction. Of servers that start together, all but one fail on a duplicate.
            let batch = format!("{migration}\nINSERT INTO standfast.versions VALUES ({number})");
            if let Err(error) = self.wait(self.client().batch_execute(&batch))
                && version()? < number
            {
                return Err(error);
            }
        }
        Ok(())
    }

    fn wait<T>(&self, work: impl Future<Output = std::result::Result<T, tokio_postgres::Error>>) -> Result<T> {
        let driver = self.driver.as_ref().expect("it is there until the drop");
        let outcome = driver.block_on(async { tokio::time::timeout(self.timeout, work).await });
        outcome.map_err(|_| Error::Down(format!("it has not answered within {:?}", self.timeout)))?.map_err(describe)
    }

    fn client(&self) -> &Client {
        self.client.as_ref().expect("it is there until the drop")
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.client = None;
        if let Some(driver) = self.driver.take() {
            // In one turn the connection says goodbye, which keeps an error out of PostgreSQL's log.
            driver.block_on(tokio::task::yield_now());
            // A plain drop would wait for a name's lookup, however long that takes.
            driver.shutdown_background();
        }
    }
}

/// PostgreSQL's text cannot hold NUL, which a model's name can.
pub fn replace_nul(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}

fn describe(error: tokio_postgres::Error) -> Error {
    let io_kind = error.source().and_then(|cause| cause.downcast_ref::<io::Error>()).map(io::Error::kind);
    // TLS reports a bad certificate as the first of these kinds, and a host name that none can have as the second.
    let is_tls_refusal = |kind| {
        kind == io::ErrorKind::InvalidData || kind == io::ErrorKind::InvalidInput && error.to_string().contains("TLS")
    };
    let is_transient = error.is_closed()
        || io_kind.is_some_and(|kind| !is_tls_refusal(kind))
        || error.code().is_some_and(|state| TRANSIENT_CLASSES.iter().any(|class| state.code().starts_with(class)));
    let text = match (error.as_db_error(), error.source()) {
        (Some(said), _) => said.message().into(),
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    };
    if is_transient { Error::Down(text) } else { Error::Refusing(text) }
}
