//! Who the clients are, and what each of them may use.

mod keys;
mod quota;

use std::sync::Arc;

use baton_crds::Tenant;
use baton_protocol::topology;
use hashbrown::HashMap;
use parking_lot::RwLock;

pub use self::keys::{ApiKeys, KeyTable};
pub use self::quota::{Cost, QuotaState, Quotas, Refusal, Reservation};

pub struct Tenants {
    pub quotas: Arc<Quotas>,
    /// Without keys, all clients are one tenant, whose name is empty.
    keys: Option<Arc<ApiKeys>>,
    listed: RwLock<HashMap<String, Arc<Tenant>>>,
}

impl Tenants {
    pub fn new(keys: Option<Arc<ApiKeys>>, listed: &[Tenant]) -> Self {
        let tenants = Self {
            quotas: Arc::default(),
            keys,
            listed: RwLock::default(),
        };
        tenants.set(listed);
        tenants
    }

    /// Requests under way keep the settings that they began with.
    pub fn set(&self, listed: &[Tenant]) {
        let entries = listed
            .iter()
            .map(|tenant| (tenant.name.clone(), Arc::new(tenant.clone())));
        *self.listed.write() = entries.collect();
    }

    /// The tenant that has this key. One that is not listed has the defaults.
    pub fn authenticate(&self, key: Option<&[u8]>) -> Option<Arc<Tenant>> {
        let name = match &self.keys {
            Some(keys) => keys.tenant(key?)?,
            None => String::new(),
        };
        Some(self.find(name))
    }

    fn find(&self, name: String) -> Arc<Tenant> {
        let listed = self.listed.read().get(&name).cloned();
        listed.unwrap_or_else(|| {
            Arc::new(Tenant {
                name,
                ..Tenant::default()
            })
        })
    }

    /// For `/topology`. `None` without keys.
    pub fn describe(&self) -> Option<topology::Tenants> {
        let keys = self.keys.as_ref()?;
        let mut counts = keys.counts();
        for name in self.listed.read().keys() {
            counts.entry(name.clone()).or_default();
        }
        let describe = |(name, keys)| {
            let tenant = self.find(name);
            topology::Tenant {
                name: tenant.name.clone(),
                keys,
                weight: tenant.weight_or_default(),
                is_batch: tenant.is_batch(),
                tokens_per_minute: tenant.tokens_per_minute,
            }
        };
        Some(topology::Tenants {
            secret_problem: keys.problem(),
            all: counts.into_iter().map(describe).collect(),
        })
    }
}
