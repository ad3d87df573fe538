//! What routers and workers say to each other.

use std::path::Path;

use protox::prost_reflect::{DescriptorPool, FieldDescriptor, Kind, MethodDescriptor};

use crate::release::{Facts, Release, in_repository};

const FOLDER: &str = "protocol/proto";

#[test]
fn every_call_field_and_enum_value_is_unchanged() {
    let current = describe(&in_repository(FOLDER));
    for release in Release::all() {
        release.assert_all_kept(&describe(&release.path(FOLDER)), &current);
    }
}

fn describe(folder: &Path) -> Facts {
    let files = protox::compile(["worker.proto"], [folder]).unwrap();
    let descriptors = DescriptorPool::from_file_descriptor_set(files).unwrap();
    let mut facts = Facts::new();
    for service in descriptors.services() {
        facts.extend(service.methods().map(describe_method));
    }
    for message in descriptors.all_messages() {
        facts.extend(message.fields().map(describe_field));
    }
    for enumeration in descriptors.all_enums() {
        for value in enumeration.values() {
            let name = enumeration.full_name();
            facts.insert(format!("{name}.{} = {}", value.name(), value.number()));
        }
    }
    facts
}

fn describe_method(method: MethodDescriptor) -> String {
    let stream_if = |is_streamed| if is_streamed { "stream " } else { "" };
    format!(
        "rpc {}({}{}) returns ({}{})",
        method.full_name(),
        stream_if(method.is_client_streaming()),
        method.input().full_name(),
        stream_if(method.is_server_streaming()),
        method.output().full_name(),
    )
}

fn describe_field(field: FieldDescriptor) -> String {
    let kind = match field.kind() {
        Kind::Message(message) => message.full_name().to_owned(),
        Kind::Enum(enumeration) => enumeration.full_name().to_owned(),
        scalar => format!("{scalar:?}"),
    };
    // An `optional` field is alone in a oneof of its own.
    let oneof = match field.containing_oneof() {
        Some(oneof) => format!(" in {}", oneof.name()),
        None => String::new(),
    };
    format!(
        "{:?} {kind} {} = {}{oneof}",
        field.cardinality(),
        field.full_name(),
        field.number()
    )
}
