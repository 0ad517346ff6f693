//! The models that were added to a running server. They stay until they are removed.

use std::collections::BTreeSet;

use serde_json::{Map, Value};
use standfast_control::{ModelSettings, Requester};

use crate::{Error, Result, Store, tenants};

/// The most models that an error or a warning names.
const SHOWN_MAX: usize = 5;

impl Store {
    pub fn added_models(&self) -> Result<Vec<ModelSettings>> {
        let mut statement = self.database.prepare("SELECT settings FROM models ORDER BY rowid")?;
        statement.query_and_then([], |row| Ok(serde_json::from_str(&row.get::<_, String>(0)?)?))?.collect()
    }

    pub fn add_model(&mut self, requester: &Requester, model: &ModelSettings) -> Result<()> {
        self.change(requester, "add model", model.id(), |revision| {
            let settings = serde_json::to_string(model)?;
            revision.transaction.execute("INSERT OR REPLACE INTO models VALUES (?, ?)", (model.id(), &settings))?;
            Ok(Some(settings))
        })
    }

    /// Refuses a tenant's new model that neither this server nor one `elsewhere` has. Those that it lists already stay,
    /// since they may come back. Before a server's first start nothing is known of its models.
    pub(crate) fn check_models(
        &self,
        name: &str,
        fields: &Map<String, Value>,
        elsewhere: &BTreeSet<String>,
    ) -> Result<()> {
        let Some(wanted) = fields.get("models").and_then(Value::as_array) else { return Ok(()) };
        let Some(mut known) = self.known_models()? else { return Ok(()) };
        known.extend(elsewhere.iter().cloned());
        let listed = tenants::find(&self.database, name)?.and_then(|tenant| tenant.models).unwrap_or_default();
        let is_unknown = |id: &&str| !known.contains(*id) && !listed.iter().any(|listed| listed == id);
        let Some(unknown) = wanted.iter().filter_map(Value::as_str).find(is_unknown) else { return Ok(()) };
        let shown: Vec<_> = known.iter().take(SHOWN_MAX).collect();
        let more = if known.len() > SHOWN_MAX { " and more" } else { "" };
        Err(Error::invalid(
            "models",
            format!("no model is called {unknown:?}; add it first, or choose from {shown:?}{more}"),
        ))
    }

    /// The first few models that stored tenants list and this server lacks, each after its tenant.
    pub fn unknown_models(&self) -> Result<Vec<(String, String)>> {
        let known = serde_json::to_string(&self.known_models()?.unwrap_or_default())?;
        let mut statement = self.database.prepare(
            "SELECT name, listed.value FROM tenants, json_each(terms, '$.models') AS listed
             WHERE listed.type = 'text' AND listed.value NOT IN (SELECT value FROM json_each(?)) LIMIT ?",
        )?;
        Ok(statement.query_map((known, SHOWN_MAX as i64), |row| row.try_into())?.collect::<rusqlite::Result<_>>()?)
    }

    pub fn remove_model(&mut self, requester: &Requester, id: &str) -> Result<()> {
        self.change(requester, "remove model", id, |revision| {
            revision.withdraw_model(id)?;
            Ok(revision.transaction.execute("DELETE FROM models WHERE id = ?", [id]).map(|_| None)?)
        })
    }
}
