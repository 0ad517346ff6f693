//! The models that were added to a running server. They stay until they are removed.

use standfast_control::{ModelSettings, Origin};

use crate::{Result, Store};

impl Store {
    pub fn added_models(&self) -> Result<Vec<ModelSettings>> {
        let mut statement = self.database.prepare("SELECT settings FROM models ORDER BY rowid")?;
        statement.query_and_then([], |row| Ok(serde_json::from_str(&row.get::<_, String>(0)?)?))?.collect()
    }

    pub fn add_model(&mut self, origin: &Origin, model: &ModelSettings) -> Result<()> {
        self.change(origin, "add model", model.id(), |revision| {
            let settings = serde_json::to_string(model)?;
            revision.transaction.execute("INSERT OR REPLACE INTO models VALUES (?, ?)", (model.id(), &settings))?;
            Ok(Some(settings))
        })
    }

    pub fn remove_model(&mut self, origin: &Origin, id: &str) -> Result<()> {
        self.change(origin, "remove model", id, |revision| {
            Ok(revision.transaction.execute("DELETE FROM models WHERE id = ?", [id]).map(|_| None)?)
        })
    }
}
