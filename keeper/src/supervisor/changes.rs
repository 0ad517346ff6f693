//! What the operator changes while the server runs: its configuration and its models.

use anyhow::{Result, bail, ensure};
use standfast_control::{Change, DeviceName, GatewayOrder, GatewaySettings, ModelSettings, Origin};
use standfast_ipc::monotonic_now;

use super::Supervisor;
use super::roster::WITHDRAWN;
use crate::confinement::Confinement;
use crate::model::{Identity, Model, Tenure};
use crate::retry::{LoadRetry, Preempted};

const ANSWERS_KEPT: usize = 64;

impl Supervisor<'_> {
    /// One at a time. The loop goes on turning while a model loads.
    pub(super) fn make_next_change(&mut self) {
        let Some((change, origin)) = self.petitions.pop_front() else { return self.retry_failed_lane() };
        // A gateway's successor asks again.
        let refusal = match self.answers.iter().find(|(call, _)| *call == origin.call) {
            Some((_, refusal)) => refusal.clone(),
            None => self.make(change, &origin).err().map(|error| format!("{error:#}")).inspect(|refusal| {
                tracing::error!("a change is refused, and the server goes on as it was: {refusal}");
            }),
        };
        self.answer(origin.call, refusal);
    }

    /// Whether the removal of a model that is still loading has been asked for. That is no further change.
    pub(super) fn is_called_off(&mut self, index: usize) -> bool {
        let Model { identity, tenure: Tenure::Arriving, .. } = &self.models[index] else { return false };
        let id = identity.settings.id();
        let removal =
            self.petitions.iter().position(|(change, _)| matches!(change, Change::RemoveModel(named) if named == id));
        if let Some((_, origin)) =
            removal.filter(|_| !self.serves(id)).and_then(|position| self.petitions.remove(position))
        {
            self.answer(origin.call, None);
        }
        removal.is_some()
    }

    pub(super) fn is_change_waiting(&self) -> bool {
        !self.petitions.is_empty() || self.reception.state().upgrade.is_some()
    }

    /// Loads a model again that has failed to, if it is time for one.
    fn retry_failed_lane(&mut self) {
        let now = monotonic_now();
        let has_failed = |model: &&mut Model| model.tenure == Tenure::Serving && model.error.is_some();
        let mut failed = self.models.iter_mut().filter(has_failed);
        let Some(index) = failed.find_map(|model| model.retry.is_due(now).then_some(model.index)) else { return };
        if self.is_change_waiting() {
            return;
        }
        let Identity { number, settings, .. } = self.models[index].identity.clone();
        let roster = self.withdrawn().and_then(|withdrawn| self.roster(&self.settings, &withdrawn));
        let outcome = roster.and_then(|mut roster| {
            (roster.replaced, roster.is_background) = (vec![number], true);
            self.adopt_roster(&roster, |_| Ok(()))
        });
        let model = &mut self.models[index];
        match outcome {
            Err(error) if error.is::<Preempted>() || self.signals > 0 => {}
            Err(error) => {
                let delay = model.retry.postpone(monotonic_now());
                tracing::error!("{error:#}; the next attempt is in {delay:?}");
                model.error = Some(format!("{error:#}"));
            }
            // A dedicated tenant's lane is tried in place, and its failure is none of the change.
            Ok(()) if model.tenure == Tenure::Serving && model.error.is_some() => {
                _ = model.retry.postpone(monotonic_now())
            }
            Ok(()) => tracing::info!("{} has loaded after all", settings.id()),
        }
    }

    /// The numbers of the lanes that would stay, but whose sources have other files by now.
    fn outdated_lanes(&mut self, models: &[ModelSettings]) -> Vec<u64> {
        let mut outdated = Vec::new();
        for settings in models {
            let Some(index) = self.find_shared_lane(settings) else { continue };
            match self.has_source_changed(index) {
                Ok(false) => {}
                Ok(true) => {
                    tracing::info!("the files of {} have changed", settings.source);
                    outdated.push(self.models[index].identity.number);
                }
                Err(error) => tracing::warn!("{} keeps its weights: {error:#}", settings.source),
            }
        }
        outdated
    }

    fn answer(&mut self, call: String, refusal: Option<String>) {
        self.publish();
        let answer = GatewayOrder::Answer { call: call.clone(), refusal: refusal.clone() };
        self.gateway.workers().for_each(|gateway| gateway.order(&answer, &[]));
        self.answers.push_front((call, refusal));
        self.answers.truncate(ANSWERS_KEPT);
    }

    fn serves(&self, id: &str) -> bool {
        self.models.iter().any(|model| model.tenure == Tenure::Serving && model.identity.settings.id() == id)
    }

    /// Why a dedicated tenant that is served would not be, once the arriving lanes have taken over.
    fn harm_to_dedicated(&self) -> Option<&str> {
        let lanes = |tenure| self.models.iter().filter(move |model| model.tenure == tenure);
        let replaces_a_good_one = |new: &&Model| {
            lanes(Tenure::Serving).any(|old| {
                old.error.is_none()
                    && (&old.executors.model, &old.executors.tenant) == (&new.executors.model, &new.executors.tenant)
            })
        };
        lanes(Tenure::Arriving).filter(replaces_a_good_one).find_map(|model| model.error.as_deref())
    }

    fn make(&mut self, change: Change, origin: &Origin) -> Result<()> {
        match change {
            Change::Reload => self.reload(origin),
            Change::AddModel(model) => self.add_model(&model, origin),
            Change::RemoveModel(id) => self.remove_model(&id, origin),
            Change::Migrate { model, to } => {
                self.migrate(&model, to).map(|()| self.audit(origin, "move model", &model, Some(to)))
            }
            Change::Drain(device) => {
                self.drain(device).map(|()| self.audit(origin, "drain", &device.to_string(), None))
            }
            Change::Undrain(device) => {
                self.set_drained(device, false).map(|()| self.audit(origin, "undrain", &device.to_string(), None))
            }
            Change::Dedication => self.adopt_roster(&self.roster(&self.settings, &self.withdrawn()?)?, |_| Ok(())),
        }
    }

    /// The change has been made by now, so a store that fails is no reason to report a refusal.
    fn audit(&self, origin: &Origin, action: &str, subject: &str, to: Option<DeviceName>) {
        let noted = self
            .state_dir
            .store()
            .and_then(|mut store| Ok(store.note(origin, action, subject, to.map(String::from))?));
        if let Err(error) = noted {
            tracing::error!("the audit log lacks a change: {error:#}");
        }
    }

    fn reload(&mut self, origin: &Origin) -> Result<()> {
        let settings = (self.reread)()?;
        let fixed = self.settings.fixed_difference(&settings);
        ensure!(fixed.is_none(), "`{}` cannot change while the server runs; restart it", fixed.unwrap_or_default());
        let (limits, tenants, access) =
            (settings.limits, settings.tenants.clone(), crate::access(&settings, self.state_dir)?);
        let mut roster = self.roster(&settings, &[])?;
        roster.replaced = self.outdated_lanes(&roster.models);
        ensure!(self.signals == 0, "the server is shutting down");
        // The operator may have mended what they failed of. If not, that is no reason to refuse the reload.
        self.models.iter_mut().for_each(|model| model.retry = LoadRetry::at_once());
        self.adopt_roster(&roster, |keeper| {
            if let Some(harm) = keeper.harm_to_dedicated() {
                bail!("{harm}");
            }
            keeper.state_dir.store()?.note_reload(origin, &settings.configuration())?;
            keeper.state_dir.remember(&tenants)?;
            keeper.set_withdrawn(&[])?;
            keeper.reception.state().check_passed = settings.lineage.check_passed();
            keeper.gateway_settings = GatewaySettings {
                limits,
                tenants,
                access,
                store: settings.store.clone(),
                metrics_token: settings.metrics_token.clone(),
                public_metrics: settings.public_metrics,
                tls: settings.tls.clone(),
                cors_origins: settings.cors_origins.clone(),
                ..keeper.gateway_settings.clone()
            };
            let order = GatewayOrder::Configure(keeper.gateway_settings.clone());
            keeper.gateway.workers().for_each(|gateway| gateway.order(&order, &[]));
            keeper.family.confinement = Confinement::new(&settings, &keeper.state_dir.path);
            keeper.settings = settings;
            keeper.note_reload();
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
        let failed = self.find_shared_lane(model).map(|index| &self.models[index]).filter(|lane| lane.error.is_some());
        roster.replaced.extend(failed.map(|lane| lane.identity.number));
        self.adopt_roster(&roster, |keeper| {
            if is_new { Ok(keeper.state_dir.store()?.add_model(origin, model)?) } else { Ok(()) }
        })
    }

    fn remove_model(&mut self, id: &str, origin: &Origin) -> Result<()> {
        ensure!(self.serves(id), "there is no model called {id:?}");
        let mut withdrawn = self.withdrawn()?;
        withdrawn.extend(self.settings.models.iter().any(|model| model.id() == id).then(|| id.into()));
        let mut roster = self.roster(&self.settings, &withdrawn)?;
        roster.models.retain(|model| model.id() != id);
        self.adopt_roster(&roster, |keeper| {
            keeper.state_dir.store()?.remove_model(origin, id)?;
            keeper.set_withdrawn(&withdrawn)
        })
    }

    fn set_withdrawn(&mut self, ids: &[String]) -> Result<()> {
        self.family.estate.set_value(WITHDRAWN, &ids)?;
        self.gateway.workers().for_each(|gateway| self.family.bequeath(gateway, WITHDRAWN));
        Ok(())
    }
}
