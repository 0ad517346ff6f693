//! Tenants: who a request comes from, what it may use, and what it is billed.

mod auth;
mod billing;
mod blocking_pool;
mod pacing;
mod replies;
mod resources;
mod semaphore;

use std::sync::Arc;

use standfast_journal::UsageState;

use self::auth::Authenticator;
pub use self::auth::{Caller, Credentials, bearer};
pub use self::billing::{Billing, Reservation, StoreSync, TokenCounts, TokenEstimate};
use self::blocking_pool::BlockingPool;
pub use self::pacing::{Pacer, SLICE_BYTES, TimeSlices};
pub use self::replies::Replies;
use self::resources::ResourceTable;
pub use self::resources::{TenantResources, tenant_id};
pub use self::semaphore::TenantSemaphore;
use crate::control::Control;

pub struct Tenants {
    pub auth: Arc<Authenticator>,
    pub billing: Arc<Billing>,
    pub replies: Arc<Replies>,
    pub resources: ResourceTable,
    pub blocking_pool: Arc<BlockingPool>,
}

impl Tenants {
    pub fn open(control: &Arc<Control>, usage_state: UsageState) -> standfast_store::Result<Self> {
        let settings = control.settings.load_full();
        let auth = Arc::new(Authenticator::new(&settings));
        let billing = Arc::new(Billing::open(&settings, usage_state, Arc::clone(&auth))?);
        let blocking_pool = Arc::new(BlockingPool::new(control.heartbeat));
        let replies = Arc::new(Replies::new(Arc::clone(control), Arc::clone(&auth), Arc::clone(&billing)));
        Ok(Self { auth, billing, replies, resources: ResourceTable::new(), blocking_pool })
    }
}
