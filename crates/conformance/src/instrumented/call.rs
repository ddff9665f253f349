//! Names for a back end's methods and objects.

macro_rules! calls {
    ($($variant:ident $method:literal,)*) => {
        /// A method of a back end that can fail.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum Call {
            $(#[doc = concat!("`", $method, "`")] $variant,)*
        }

        impl Call {
            /// Every call, for a test that fails each in turn.
            pub const ALL: &[Self] = &[$(Self::$variant),*];
        }
    };
}

calls! {
    CreateStream "create_stream",
    SynchronizeStream "synchronize_stream",
    DestroyStream "destroy_stream",
    CreateEvent "create_event",
    RecordEvent "record_event",
    QueryEvent "query_event",
    SynchronizeEvent "synchronize_event",
    WaitEvent "wait_event",
    DestroyEvent "destroy_event",
    Allocate "allocate",
    Free "free",
    AvailableMemory "available_memory",
    AllocatePinned "allocate_pinned",
    FreePinned "free_pinned",
    Upload "upload",
    Download "download",
    Copy "copy",
    Copy2d "copy_2d",
    AdmitPeer "admit_peer",
    CopyPeer "copy_peer",
    Fill "fill",
    Compile "compile",
    LoadModule "load_module",
    LoadObject "load_object",
    FindKernel "find_kernel",
    UnloadModule "unload_module",
    Launch "launch",
    CreateStamp "create_stamp",
    RecordStamp "record_stamp",
    NanosBetween "nanos_between",
    DestroyStamp "destroy_stamp",
    PrepareKernel "prepare_kernel",
    CreateChain "create_chain",
    RewriteNode "rewrite_node",
    LaunchChain "launch_chain",
    DestroyChain "destroy_chain",
    CreateGraph "create_graph",
    UpdateNode "update_node",
    UploadGraph "upload_graph",
    LaunchGraph "launch_graph",
    DestroyGraph "destroy_graph",
    CreateId "create_id",
    Join "join",
    IsReady "is_ready",
    Enqueue "enqueue",
    Abort "abort",
    Destroy "destroy",
    AdoptMemory "adopt_memory",
    DisownMemory "disown_memory",
    Enter "enter",
    StreamHandle "stream_handle",
    EventHandle "event_handle",
    AdoptStream "adopt_stream",
    DisownStream "disown_stream",
    AdoptEvent "adopt_event",
    DisownEvent "disown_event",
    AllocateShared "allocate_shared",
    FreeShared "free_shared",
    OpenShared "open_shared",
    CloseShared "close_shared",
    CreateSharedEvent "create_shared_event",
    OpenSharedEvent "open_shared_event",
    BeginCapture "begin_capture",
    EndCapture "end_capture",
    Instantiate "instantiate",
    UpdateFrom "update_from",
    RewriteLaunch "rewrite_launch",
    DestroyCapture "destroy_capture",
    KernelSymbols "kernel_symbols",
    FindGlobal "find_global",
    Occupancy "occupancy",
}

/// A kind of object that a back end makes and the server must destroy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Object {
    /// A native stream.
    Stream,
    /// A native event.
    Event,
    /// A reading of the device's clock.
    Stamp,
    /// An allocation of device memory.
    Memory,
    /// An allocation of pinned host memory.
    Pinned,
    /// A loaded module.
    Module,
    /// A chain graph.
    Chain,
    /// A graph of launches, copies and fills.
    Graph,
    /// An allocation that other processes can map.
    Shared,
    /// A mapping of another process's allocation.
    Import,
    /// One rank of a communicator.
    Communicator,
    /// Work that was captured from a stream.
    Capture,
}

impl Object {
    /// Every kind.
    pub const ALL: &[Self] = &[
        Self::Stream,
        Self::Event,
        Self::Stamp,
        Self::Memory,
        Self::Pinned,
        Self::Module,
        Self::Chain,
        Self::Graph,
        Self::Shared,
        Self::Import,
        Self::Communicator,
        Self::Capture,
    ];
}
