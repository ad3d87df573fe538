//! Events about a resource, as `kubectl describe` shows them.

use kube::runtime::events::{Event, EventType, Recorder};
use kube::{Client, Resource};

use crate::children::MANAGER;

pub async fn record(
    client: &Client,
    resource: &impl Resource<DynamicType = ()>,
    type_: EventType,
    reason: &str,
    note: String,
) {
    let event = Event {
        type_,
        reason: reason.into(),
        note: Some(note),
        action: "Reconcile".into(),
        secondary: None,
    };
    // A recorder that had seen this reason would count that event up, and drop the new note.
    let recorder = Recorder::new(client.clone(), MANAGER.into());
    if let Err(error) = recorder.publish(&event, &resource.object_ref(&())).await {
        tracing::warn!(%error, "cannot record an event");
    }
}
