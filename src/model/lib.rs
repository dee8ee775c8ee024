//! A model of an Agones cluster: its fleets, its servers and its allocator.
//!
//! Nothing here touches a socket, a file or a clock. Each method takes the time as an argument, as
//! the span since the cluster was made. So the simulator can run the model in real time, and a test
//! can run it on a virtual clock.
//!
//! The agent serves real clusters by the same rules: [`check_request`], [`selector`], [`order`] and
//! [`GameServer::allocate`].

mod autoscaler;
mod cluster;
mod fleet;
mod fleet_file;
mod game_server;
mod inventory;
mod label_selector;
pub mod order;
mod room_buffer;
pub mod selector;
mod validate;

pub use autoscaler::{Autoscaler, Buffer, BufferSize, FleetStatus, ScalingPolicy, Webhook};
pub use cluster::{Cluster, ClusterSettings, Refused, Taken};
pub use fleet::{
    Counter, Fleet, Labels, List, MAX_SERVER_BYTES, MAX_SERVERS, Metadata, Port, Template,
};
pub use fleet_file::FleetReading;
pub use game_server::{GameServer, IgnoredAction, LAST_ALLOCATED_ANNOTATION, Simulated, State};
pub use label_selector::parse_label_selector;
pub use order::NodeLoad;
pub use room_buffer::RoomBuffer;
pub use selector::looked_up_stamp;
pub use validate::{check_key, check_label, check_request, metadata_patch};
