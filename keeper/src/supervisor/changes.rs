//! What the operator changes while the server runs: its configuration and its models.

use anyhow::{Result, ensure};
use standfast_control::{Change, GatewayOrder, GatewaySettings, ModelSettings, Origin};

use super::Supervisor;
use super::roster::WITHDRAWN;
use crate::confinement::Confinement;
use crate::estate::LINEAGE;
use crate::model::Tenure;

impl Supervisor<'_> {
    /// One at a time. The loop goes on turning while a model loads.
    pub(super) fn make_next_change(&mut self) {
        let Some((change, origin)) = self.petitions.pop_front() else { return };
        // A gateway's successor asks again.
        let refusal = match self.last_answer.take().filter(|(call, _)| *call == origin.call && !call.is_empty()) {
            Some((_, refusal)) => refusal,
            None => self.make(change, &origin).err().map(|error| format!("{error:#}")).inspect(|refusal| {
                tracing::error!("a change is refused, and the server goes on as it was: {refusal}");
            }),
        };
        self.publish();
        let answer = GatewayOrder::Answer { call: origin.call.clone(), refusal: refusal.clone() };
        self.gateway.workers().for_each(|gateway| gateway.order(&answer, &[]));
        self.last_answer = Some((origin.call, refusal));
    }

    fn make(&mut self, change: Change, origin: &Origin) -> Result<()> {
        match change {
            Change::Reload => self.reload(origin),
            Change::AddModel(model) => self.add_model(&model, origin),
            Change::RemoveModel(id) => self.remove_model(&id, origin),
            Change::Dedication => self.adopt_roster(&self.roster(&self.settings, &self.withdrawn()?)?, |_| Ok(())),
        }
    }

    fn reload(&mut self, origin: &Origin) -> Result<()> {
        let settings = (self.reread)()?;
        let fixed = self.settings.fixed_difference(&settings);
        ensure!(fixed.is_none(), "`{}` cannot change while the server runs; restart it", fixed.unwrap_or_default());
        let (limits, tenants, access) =
            (settings.limits, settings.tenants.clone(), crate::access(&settings, self.state_dir)?);
        self.adopt_roster(&self.roster(&settings, &[])?, |keeper| {
            keeper.state_dir.store()?.note(origin, "reload", "the configuration")?;
            keeper.state_dir.remember(&tenants)?;
            keeper.keep_value(WITHDRAWN, &[""; 0])?;
            // So that the next keeper, which reads the new file, adopts these processes.
            keeper.keep_value(LINEAGE, &settings.lineage)?;
            keeper.reception.state().check_passed = settings.lineage.check_passed();
            keeper.gateway_settings = GatewaySettings {
                limits,
                tenants,
                access,
                tls: settings.tls.clone(),
                ..keeper.gateway_settings.clone()
            };
            let order = GatewayOrder::Configure(keeper.gateway_settings.clone());
            keeper.gateway.workers().for_each(|gateway| gateway.order(&order, &[]));
            keeper.family.confinement = Confinement::new(&settings, &keeper.state_dir.path);
            keeper.settings = settings;
            tracing::info!("the configuration is reloaded");
            Ok(())
        })
    }

    fn add_model(&mut self, model: &ModelSettings, origin: &Origin) -> Result<()> {
        let mut roster = self.roster(&self.settings, &self.withdrawn()?)?;
        let listed = roster.models.iter().find(|listed| listed.id() == model.id());
        ensure!(
            listed.is_none_or(|listed| listed == model),
            "a model called {:?} is there already; remove it, or give this one another name",
            model.id()
        );
        let is_new = listed.is_none();
        roster.models.extend(is_new.then(|| model.clone()));
        roster.retry = Some(model.id().into());
        self.adopt_roster(&roster, |keeper| {
            if is_new { Ok(keeper.state_dir.store()?.add_model(origin, model)?) } else { Ok(()) }
        })
    }

    fn remove_model(&mut self, id: &str, origin: &Origin) -> Result<()> {
        let mut served = self.models.iter().filter(|model| model.tenure == Tenure::Serving);
        ensure!(served.any(|model| model.identity.settings.id() == id), "there is no model called {id:?}");
        let mut withdrawn = self.withdrawn()?;
        withdrawn.extend(self.settings.models.iter().any(|model| model.id() == id).then(|| id.into()));
        let mut roster = self.roster(&self.settings, &withdrawn)?;
        roster.models.retain(|model| model.id() != id);
        self.adopt_roster(&roster, |keeper| {
            keeper.state_dir.store()?.remove_model(origin, id)?;
            keeper.keep_value(WITHDRAWN, &withdrawn)
        })
    }

    fn keep_value(&mut self, name: &str, value: &impl serde::Serialize) -> Result<()> {
        self.family.estate.set_value(name, value)?;
        let wardens = self.gpus.iter().flat_map(|gpu| gpu.wardens());
        self.posts()
            .flat_map(|post| post.workers())
            .chain(wardens)
            .for_each(|worker| self.family.bequeath(worker, name));
        Ok(())
    }
}
