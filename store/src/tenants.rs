use rusqlite::{Connection, OptionalExtension};
use serde_json::{Map, Value, json};
use standfast_control::{TENANTS_MAX, Tenant};

use crate::{Caller, Error, Result, Store, TENANTS_MARKER, parse_fields};

impl Store {
    pub fn has_had_tenants(&self) -> Result<bool> {
        Ok(self.database.query_row("SELECT EXISTS (SELECT * FROM tenants)", [], |row| row.get(0))?)
    }

    pub fn dedicated_tenants(&self) -> Result<Vec<Tenant>> {
        let found = self.tenants_where("terms ->> 'dedicated'", [])?;
        Ok(found.into_iter().filter_map(|(_, tenant)| tenant).collect())
    }

    pub(crate) fn list_tenants(&self, caller: &Caller<'_>) -> Result<Value> {
        let stored = self.tenants_where("terms IS NOT NULL", [])?.into_iter().filter_map(|(_, tenant)| tenant);
        let mut tenants: std::collections::BTreeMap<_, _> =
            stored.map(|tenant| (tenant.name.clone(), describe(&tenant, false))).collect();
        tenants.extend(caller.configured.iter().map(|tenant| (tenant.name.clone(), describe(tenant, true))));
        Ok(json!({"tenants": tenants.into_values().collect::<Vec<_>>()}))
    }

    pub(crate) fn show_tenant(&self, name: &str, caller: &Caller<'_>) -> Result<Value> {
        match caller.configured(name) {
            Some(tenant) => Ok(describe(tenant, true)),
            None => Ok(describe(&find(&self.database, name)?.ok_or_else(|| missing(name))?, false)),
        }
    }

    pub(crate) fn write_tenant(
        &mut self,
        name: &str,
        mut fields: Map<String, Value>,
        keeps_the_rest: bool,
        caller: &Caller<'_>,
    ) -> Result<Value> {
        refuse_configured(name, caller)?;
        if fields.contains_key("keys") {
            return Err(Error::invalid("keys", "only the configuration file lists keys; have the server issue one"));
        }
        // So that what has been read can be written back.
        fields.remove("configured");
        if fields.insert("name".into(), name.into()).is_some_and(|given| given != name) {
            return Err(Error::invalid("name", "differs from the one in the path; a tenant cannot be renamed"));
        }
        self.change(caller.requester, "set tenant", name, |revision| {
            let earlier = find(revision.transaction, name)?;
            if keeps_the_rest {
                let mut merged: Map<_, _> =
                    serde_json::from_value(json!(earlier.as_ref().ok_or_else(|| missing(name))?))?;
                merged.append(&mut fields);
                fields = merged;
            }
            let tenant: Tenant = parse_fields(fields)?;
            tenant.validation_error().map_or(Ok(()), |(field, rule)| Err(Error::invalid(field, rule)))?;
            if earlier.is_none() {
                check_room(revision.transaction)?;
                // They were a tenant's of the same name in the configuration file.
                revision.disown(name)?;
            }
            let terms = serde_json::to_string(&tenant)?;
            set_terms(revision.transaction, name, Some(&terms), revision.number).map(|()| Some(terms))
        })?;
        // A second record, in case the database is lost.
        let _ = std::fs::File::create(self.folder.join(TENANTS_MARKER));
        self.show_tenant(name, caller)
    }

    /// Its usage stays in the ledger.
    pub(crate) fn delete_tenant(&mut self, name: &str, caller: &Caller<'_>) -> Result<Value> {
        refuse_configured(name, caller)?;
        self.change(caller.requester, "delete tenant", name, |revision| {
            if find(revision.transaction, name)?.is_none() && !revision.is_repeated {
                return Err(missing(name));
            }
            revision.disown(name)?;
            set_terms(revision.transaction, name, None, revision.number).map(|()| None)
        })?;
        Ok(json!({"name": name, "deleted": true}))
    }

    pub(crate) fn tenants_where(
        &self,
        condition: &str,
        parameters: impl rusqlite::Params,
    ) -> Result<Vec<(String, Option<Tenant>)>> {
        let mut statement =
            self.database.prepare_cached(&format!("SELECT name, terms FROM tenants WHERE {condition}"))?;
        let rows = statement.query_and_then(parameters, |row| {
            let terms: Option<String> = row.get(1)?;
            Ok((row.get(0)?, terms.as_deref().map(serde_json::from_str).transpose()?))
        });
        rows?.collect()
    }
}

pub(crate) fn set_terms(database: &Connection, name: &str, terms: Option<&str>, revision: i64) -> Result<()> {
    let sql = "INSERT INTO tenants VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET terms = ?2, revision = ?3";
    Ok(database.prepare_cached(sql)?.execute((name, terms, revision)).map(drop)?)
}

pub(crate) fn find(database: &Connection, name: &str) -> Result<Option<Tenant>> {
    let terms = database.query_row("SELECT terms FROM tenants WHERE name = ?", [name], |row| row.get(0));
    let terms: Option<String> = terms.optional()?.flatten();
    Ok(terms.as_deref().map(serde_json::from_str).transpose()?)
}

pub(crate) fn missing(name: &str) -> Error {
    Error::Missing(format!("tenant {name:?}"))
}

fn check_room(database: &Connection) -> Result<()> {
    // The first test is quick, and spares the count until there have been that many.
    let sql =
        "SELECT CASE WHEN (SELECT max(rowid) FROM tenants) >= ?1 THEN (SELECT count(terms) FROM tenants) >= ?1 END";
    match database.query_row(sql, [TENANTS_MAX as i64], |row| row.get(0))? {
        Some(true) => Err(Error::Conflict(format!("there are {TENANTS_MAX} tenants, which is the most"))),
        _ => Ok(()),
    }
}

fn refuse_configured(name: &str, caller: &Caller<'_>) -> Result<()> {
    let conflict =
        |_| Error::Conflict(format!("the tenant {name:?} is in the configuration file; edit that, and reload"));
    caller.configured(name).map(conflict).map_or(Ok(()), Err)
}

fn describe(tenant: &Tenant, is_configured: bool) -> Value {
    let mut description = json!(Tenant { keys: Vec::new(), ..tenant.clone() });
    description["configured"] = is_configured.into();
    description
}
