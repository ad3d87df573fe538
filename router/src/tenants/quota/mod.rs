//! Holds each tenant to its `tokensPerMinute`, on all of a Router's replicas together.
//!
//! A request reserves its tokens before it starts. Each replica tells the others what it has
//! reserved and spent, through workers that repeat it to all of them.

mod account;

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_protocol::wire::Spending;
use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use self::account::{Account, Progress, Verdict};

/// A replica that does not get its own message back within this time goes on without.
const ECHO_LIMIT: Duration = Duration::from_millis(250);

pub struct Quotas {
    /// Random, so that a restarted replica is another.
    replica: u64,
    accounts: Mutex<HashMap<String, Arc<Mutex<Account>>>>,
    progress: watch::Sender<Progress>,
    has_news: Notify,
}

/// What a request may come to, in tokens.
pub struct Cost {
    pub prompts: u64,
    pub choices: u64,
    /// Of all choices together.
    pub most_output: u64,
    /// Whether the client has asked for that many. If not, a likely length is reserved.
    pub is_output_asked: bool,
}

/// For a response's headers.
#[derive(Clone, Copy)]
pub struct QuotaState {
    pub limit: u64,
    pub remaining: u64,
    /// Until nothing counts as used.
    pub reset: Duration,
    /// Why the request is refused, if it is.
    pub refusal: Option<Refusal>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Refusal {
    /// It needs this many tokens, which will be free by then.
    NoRoom {
        tokens: u64,
        retry_after: Duration,
    },
    LargerThanTheQuota,
}

/// Dropping it gives back what the request has not used.
pub struct Reservation {
    quotas: Arc<Quotas>,
    account: Arc<Mutex<Account>>,
    left: u64,
    choices: u64,
    output: u64,
}

impl Default for Quotas {
    fn default() -> Self {
        Self {
            replica: fastrand::u64(..),
            accounts: Mutex::default(),
            progress: watch::Sender::default(),
            has_news: Notify::new(),
        }
    }
}

impl Quotas {
    fn account(&self, tenant: &str) -> Arc<Mutex<Account>> {
        self.accounts.lock().entry_ref(tenant).or_default().clone()
    }

    /// There is a reservation unless the state has a refusal.
    pub async fn reserve(
        self: &Arc<Self>,
        tenant: &str,
        limit: u64,
        cost: Cost,
    ) -> (QuotaState, Option<Reservation>) {
        let account = self.account(tenant);
        let mut output = cost.most_output;
        if !cost.is_output_asked {
            output = output.min(cost.choices * account.lock().likely_output());
        }
        let tokens = (cost.prompts + output).min(limit);
        let refusal = if cost.prompts > limit {
            Some(Refusal::LargerThanTheQuota)
        } else {
            self.ask(&account, tokens, limit).await
        };

        let now = Instant::now();
        let mut locked = account.lock();
        let state = QuotaState {
            limit,
            remaining: limit.saturating_sub(locked.used(now)),
            reset: locked.time_until_below(0, now),
            refusal,
        };
        drop(locked);
        let reservation = refusal.is_none().then(|| Reservation {
            quotas: self.clone(),
            account,
            left: tokens,
            choices: cost.choices,
            output: 0,
        });
        (state, reservation)
    }

    async fn ask(&self, account: &Mutex<Account>, tokens: u64, limit: u64) -> Option<Refusal> {
        let mut updates = self.progress.subscribe();
        loop {
            let (verdict, progress) = {
                // Read under the lock, so that a message is not sent in between without the grant.
                let mut account = account.lock();
                let progress = *updates.borrow_and_update();
                (
                    account.ask(tokens, limit, progress, Instant::now()),
                    progress,
                )
            };
            match verdict {
                Verdict::Granted => {
                    self.has_news.notify_one();
                    return None;
                }
                Verdict::Refused { retry_after } => {
                    return Some(Refusal::NoRoom {
                        tokens,
                        retry_after,
                    });
                }
                Verdict::TooSoon => {
                    if timeout(ECHO_LIMIT, updates.changed()).await.is_err() {
                        self.note_heard(progress.sent + 1);
                    }
                }
            }
        }
    }

    /// Returns when the other replicas should be told something.
    pub async fn news(&self) {
        self.has_news.notified().await;
    }

    /// The next message for them. With `repeats`, it also has the tenants without news.
    pub fn tell(&self, repeats: bool) -> Spending {
        self.progress.send_if_modified(|progress| {
            progress.sent += 1;
            false
        });
        let sequence = self.progress.borrow().sent;
        let now = Instant::now();
        let mut tenants = Vec::new();
        for (name, account) in self.accounts.lock().iter() {
            let mut account = account.lock();
            if std::mem::take(&mut account.has_news) | (repeats && account.is_in_use(now)) {
                tenants.push(account.tell(name, now));
            }
        }
        Spending {
            replica: self.replica,
            sequence,
            tenants,
        }
    }

    /// For every message that a worker repeats, this replica's own too.
    pub fn hear(&self, told: &Spending) {
        if told.replica == self.replica {
            return self.note_heard(told.sequence);
        }
        let now = Instant::now();
        for tenant in &told.tenants {
            let account = self.account(&tenant.tenant);
            account
                .lock()
                .hear(told.replica, told.sequence, tenant, now);
        }
    }

    fn note_heard(&self, sequence: u64) {
        self.progress
            .send_modify(|progress| progress.heard = progress.heard.max(sequence));
    }
}

impl Reservation {
    pub fn spend(&mut self, prompt: u64, output: u64) {
        let from_reserve = self.left.min(prompt + output);
        self.left -= from_reserve;
        self.output += output;
        self.account
            .lock()
            .spend(prompt + output, from_reserve, Instant::now());
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut account = self.account.lock();
        account.release(self.left);
        if self.output > 0 {
            account.note_answer(self.output / self.choices);
        }
        self.quotas.has_news.notify_one();
    }
}
