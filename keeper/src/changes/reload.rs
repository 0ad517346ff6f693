//! Applies new settings to a running server, and saves them for the next keeper.

use anyhow::{Result, bail, ensure};
use standfast_control::{GatewayCommand, GatewaySettings, ModelSettings, Requester};

use super::apply::{REMOVED_MODELS, apply, desired_state};
use super::loading::has_source_changed;
use crate::handover::launcher_link::LauncherLink;
use crate::handover::launcher_protocol::SavedCommand;
use crate::instances::reconcile;
use crate::instances::retry::LoadRetry;
use crate::process::fd_store::COMMAND;
use crate::process::sandbox::Sandbox;
use crate::settings::Settings;
use crate::state_dir::tenants;
use crate::supervisor::Supervisor;
use crate::supervisor::server::Server;

pub fn reload(
    supervisor: &mut Supervisor<'_>,
    settings: Settings,
    launcher: &LauncherLink,
    requester: &Requester,
) -> Result<()> {
    let server = &supervisor.server;
    let fixed = server.settings.fixed_difference(&settings);
    ensure!(fixed.is_none(), "`{}` cannot change while the server runs; restart it", fixed.unwrap_or_default());
    let access = tenants::access(&settings, server.state_dir)?;
    let mut desired = desired_state(server, &settings, &[])?;
    desired.replaced = outdated_instances(supervisor, &desired.models);
    ensure!(supervisor.stop_signals == 0, "the server is shutting down");
    // The operator may have fixed what made them fail. If not, that is no reason to refuse the reload.
    supervisor.server.instances.iter_mut().for_each(|instance| instance.retry = LoadRetry::at_once());
    apply(supervisor, &desired, |Supervisor { server, control_socket, .. }| {
        if let Some(error) = reconcile::regression(&server.instances) {
            bail!("{error}");
        }
        server.state_dir.store()?.note_reload(requester, &settings.configuration())?;
        server.state_dir.remember(&settings.tenants)?;
        server.store_value(REMOVED_MODELS, &Vec::<String>::new())?;
        control_socket.state().check_passed = settings.compatibility.check_passed();
        server.gateways.settings = GatewaySettings {
            limits: settings.limits,
            tenants: settings.tenants.clone(),
            access,
            store: settings.store.clone(),
            metrics_token: settings.metrics_token.clone(),
            public_metrics: settings.public_metrics,
            tls: settings.tls.clone(),
            cors_origins: settings.cors_origins.clone(),
            ..server.gateways.settings.clone()
        };
        server.gateways.broadcast(&GatewayCommand::Configure(server.gateways.settings.clone()));
        server.spawner.sandbox = Sandbox::new(&settings, &server.state_dir.path);
        server.settings = settings;
        control_socket.state().config_error = None;
        save_command(server, launcher);
        tracing::info!("the configuration is reloaded");
        Ok(())
    })
}

/// The next keeper starts with the present settings and binary, whatever their files hold by then.
pub fn save_command(server: &mut Server<'_>, launcher: &LauncherLink) {
    let command = SavedCommand::new(server.state_dir.path.clone(), &server.settings, Some(&server.gateways.settings));
    match command.and_then(|command| Ok(launcher.save(&command).and_then(|()| command.handles())?)) {
        Ok(handles) => server.store_fds(COMMAND, handles),
        Err(error) => tracing::error!("cannot save the configuration for the next keeper: {error:#}"),
    }
}

/// The numbers of the instances that would stay, but whose sources have other files by now.
fn outdated_instances(supervisor: &mut Supervisor<'_>, models: &[ModelSettings]) -> Vec<u64> {
    let mut outdated = Vec::new();
    for settings in models {
        let Some(index) = reconcile::find_shared(&supervisor.server.instances, settings) else { continue };
        match has_source_changed(supervisor, index) {
            Ok(false) => {}
            Ok(true) => {
                tracing::info!("the files of {} have changed", settings.source);
                outdated.push(supervisor.server.instances[index].identity.number);
            }
            Err(error) => tracing::warn!("{} keeps its weights: {error:#}", settings.source),
        }
    }
    outdated
}
