use rusqlite::{Connection, TransactionBehavior};

use crate::{Error, Result};

/// A schema's version is the number of these that it has had. Never change one that has been released: add another.
const MIGRATIONS: &[&str] = &[
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
    include_str!("migrations/3.sql"),
    include_str!("migrations/4.sql"),
    include_str!("migrations/5.sql"),
];

pub fn migrate(database: &mut Connection) -> Result<()> {
    apply(database, MIGRATIONS)
}

pub fn apply(database: &mut Connection, migrations: &[&str]) -> Result<()> {
    let version = |database: &Connection| database.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0));
    match version(database)? {
        found if found as usize > migrations.len() => return Err(Error::TooNew { found, known: migrations.len() }),
        // A backup is not in this mode, in which no writer keeps a gateway from reading.
        _ => database.pragma_update(None, "journal_mode", "WAL")?,
    }
    if version(database)? as usize == migrations.len() {
        return Ok(());
    }
    let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
    for migration in migrations.iter().skip(version(&transaction)? as usize) {
        transaction.execute_batch(migration)?;
    }
    transaction.pragma_update(None, "user_version", migrations.len() as u32)?;
    Ok(transaction.commit()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn migrations_apply_once_and_all_or_none_and_a_newer_schema_is_left_alone() {
        let mut database = Connection::open_in_memory().unwrap();
        let steps = ["CREATE TABLE t (n); INSERT INTO t VALUES (1)", "UPDATE t SET n = n + 1", "nonsense"];
        let n = |database: &Connection| database.query_row("SELECT n FROM t", [], |row| row.get::<_, u32>(0)).unwrap();
        apply(&mut database, &steps[..1]).unwrap();
        assert!(apply(&mut database, &steps).is_err());
        assert_eq!(n(&database), 1);
        (0..2).for_each(|_| apply(&mut database, &steps[..2]).unwrap());
        assert_eq!(n(&database), 2);
        assert!(matches!(apply(&mut database, &steps[..1]), Err(Error::TooNew { found: 2, known: 1 })));
    }
}
