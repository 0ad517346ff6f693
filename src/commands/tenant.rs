use anyhow::{Result, anyhow, ensure};
use clap::Subcommand;
use serde_json::{Map, Value};
use standfast_control::Tenant;
use standfast_store::Call;

use super::admin::Admin;
use super::table;

#[derive(clap::Args)]
pub struct Flags {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    admin: Admin,
}

#[derive(Subcommand)]
enum Action {
    /// Add a tenant; from then on, every request needs a key
    #[command(alias = "create")]
    Add(TenantFlags),
    /// Change some of a tenant's terms; `none` lifts a limit
    Set(TenantFlags),
    /// Show all tenants
    List,
    /// Show one tenant
    Show { name: String },
    /// Refuse its new requests, and keep its keys
    Suspend { name: String },
    /// End a suspension
    Resume { name: String },
    /// Delete it and revoke its keys; its usage stays in the ledger
    #[command(alias = "delete")]
    Remove { name: String },
}

#[derive(clap::Args)]
struct TenantFlags {
    name: String,
    /// Its share, when tenants want more than there is [default: 1]
    #[arg(long, value_name = "N", value_parser = number)]
    weight: Option<Value>,
    /// The most requests in a minute
    #[arg(long, value_name = "N", value_parser = number)]
    requests_per_minute: Option<Value>,
    /// The most tokens of prompts and replies in a minute
    #[arg(long, value_name = "N", value_parser = number)]
    tokens_per_minute: Option<Value>,
    /// The most requests at once
    #[arg(long, value_name = "N", value_parser = number)]
    max_concurrent: Option<Value>,
    /// Its budget for a calendar month, in UTC
    #[arg(long, value_name = "N", value_parser = number)]
    tokens_per_month: Option<Value>,
    /// A model that it may use; may be repeated [default: all]
    #[arg(long, value_name = "ID")]
    model: Vec<String>,
    /// Let it use all models again
    #[arg(long, conflicts_with = "model")]
    all_models: bool,
    /// Let its responses and files be written to the disk [default: true]
    #[arg(long, value_name = "BOOL")]
    store: Option<bool>,
    /// Give it executors and KV pages of its own
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    dedicated: Option<bool>,
    /// For each of those, such as 2GiB [default: four full contexts]
    #[arg(long, value_name = "SIZE")]
    kv_memory: Option<String>,
    /// The percentage of a GPU that each of those may use [default: 50]
    #[arg(long, value_name = "N", value_parser = number)]
    gpu_share: Option<Value>,
}

pub fn run(Flags { action, admin }: Flags) -> Result<()> {
    let suspend =
        |name, is_suspended: bool| Call::PatchTenant(name, Map::from_iter([("suspended".into(), is_suspended.into())]));
    let call = match action {
        Action::Add(terms) => {
            // Otherwise a name such as `..` would go astray in the path.
            Tenant::named(&terms.name)
                .validation_error()
                .map_or(Ok(()), |(field, rule)| Err(anyhow!("`{field}`: {rule}")))?;
            let is_taken = admin.call(Call::Tenant(terms.name.clone())).is_ok();
            ensure!(!is_taken, "the tenant {:?} exists; `standfast tenant set` changes it", terms.name);
            Call::PutTenant(terms.name.clone(), terms.fields())
        }
        Action::Set(terms) => Call::PatchTenant(terms.name.clone(), terms.fields()),
        Action::List => Call::Tenants,
        Action::Show { name } => Call::Tenant(name),
        Action::Suspend { name } => suspend(name, true),
        Action::Resume { name } => suspend(name, false),
        Action::Remove { name } => {
            return admin.print(&admin.call(Call::DeleteTenant(name.clone()))?, || {
                format!("The tenant {name:?} is deleted.\n")
            });
        }
    };
    let answer = admin.call(call)?;
    admin.print(&answer, || describe(answer["tenants"].as_array().map_or(std::slice::from_ref(&answer), Vec::as_slice)))
}

fn describe(tenants: &[Value]) -> String {
    let row = |tenant: &Value| {
        let cell = |field: &str| table::cell(&tenant[field]);
        let models =
            tenant["models"].as_array().map(|models| models.iter().map(table::cell).collect::<Vec<_>>().join(", "));
        let notes: Vec<_> =
            ["suspended", "dedicated", "configured"].into_iter().filter(|&note| tenant[note] == true).collect();
        [
            cell("name"),
            tenant["weight"].as_f64().unwrap_or_default().to_string(),
            cell("requests_per_minute"),
            cell("tokens_per_minute"),
            cell("max_concurrent"),
            cell("tokens_per_month"),
            models.unwrap_or("all".into()),
            notes.join(", "),
        ]
    };
    let titles = ["TENANT", "WEIGHT", "REQUESTS/MIN", "TOKENS/MIN", "AT ONCE", "TOKENS/MONTH", "MODELS", "NOTES"];
    table::table(titles, tenants.iter().map(row))
}

impl TenantFlags {
    /// Those that were given.
    fn fields(self) -> Map<String, Value> {
        let models =
            if self.model.is_empty() { self.all_models.then_some(Value::Null) } else { Some(self.model.into()) };
        let given = [
            ("weight", self.weight),
            ("requests_per_minute", self.requests_per_minute),
            ("tokens_per_minute", self.tokens_per_minute),
            ("max_concurrent", self.max_concurrent),
            ("tokens_per_month", self.tokens_per_month),
            ("models", models),
            ("store", self.store.map(Value::from)),
            ("dedicated", self.dedicated.map(Value::from)),
            ("kv_memory", self.kv_memory.map(|size| Some(size).filter(|size| size != "none").into())),
            ("gpu_share", self.gpu_share),
        ];
        given.into_iter().filter_map(|(field, value)| Some((field.into(), value?))).collect()
    }
}

fn number(text: &str) -> Result<Value, &'static str> {
    let number = || text.replace('_', "").parse().map(Value::Number).map_err(|_| "give a number, or `none`");
    if text == "none" { Ok(Value::Null) } else { number() }
}
