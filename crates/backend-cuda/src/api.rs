//! The driver's entry points: <https://docs.nvidia.com/cuda/cuda-driver-api/>.
//!
//! `cudarc`'s own functions panic on a missing symbol, and return an enum that a newer driver's
//! status may not fit. So we take its types, and call through a table of our own.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::PathBuf;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, *};
use streamfence_core::backend::support::{Library, PerProcess, entry_points};
use streamfence_core::{ErrorKind, Result};

use crate::status::{Names, Status};

const FILES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };
const REMEDY: &str = "install an NVIDIA driver for CUDA 12.0 or later (version 525 and up)";

pub(crate) static DRIVER: PerProcess<Api> = PerProcess::new("CUDA");
/// Apart from the table, since a failure to start needs them too.
pub(crate) static NAMES: OnceLock<Names> = OnceLock::new();

pub(crate) fn open() -> Result<Library> {
    // SAFETY: these files are NVIDIA's driver.
    unsafe { Library::open("the CUDA driver", FILES.iter().map(PathBuf::from), REMEDY) }
}

/// Loads and initialises the driver, once.
pub(crate) fn api() -> Result<&'static Api> {
    // SAFETY: the driver's functions have the signatures below.
    DRIVER.get_or_start(|| unsafe {
        let library = open()?;
        let api = Api::resolve(&library)?;
        let names = Names::resolve(&library)?;
        NAMES.get_or_init(|| names);
        api.cuInit(0).map_err(|status| status.as_kind(ErrorKind::Unavailable))?;
        Ok(api)
    })
}

entry_points! {
    /// Everything that is `required` is in CUDA 12.0.
    pub(crate) struct Api like sys -> Status;
    required {
        fn cuInit(flags: c_uint);
        fn cuDriverGetVersion(version: *mut c_int);
        fn cuDeviceGetCount(count: *mut c_int);
        fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
        fn cuDeviceGetName(name: *mut c_char, capacity: c_int, device: CUdevice);
        fn cuDeviceGetUuid_v2(id: *mut CUuuid, device: CUdevice);
        fn cuDeviceGetAttribute(value: *mut c_int, which: CUdevice_attribute, device: CUdevice);
        fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
        fn cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice);
        fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
        fn cuDevicePrimaryCtxRelease_v2(device: CUdevice);

        fn cuCtxGetCurrent(context: *mut CUcontext);
        fn cuCtxSetCurrent(context: CUcontext);
        fn cuCtxPushCurrent_v2(context: CUcontext);
        fn cuCtxPopCurrent_v2(context: *mut CUcontext);
        fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);
        fn cuCtxGetLimit(value: *mut usize, limit: CUlimit);
        fn cuCtxSetLimit(limit: CUlimit, value: usize);

        fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
        fn cuStreamSynchronize(stream: CUstream);
        fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
        fn cuStreamDestroy_v2(stream: CUstream);

        fn cuEventCreate(event: *mut CUevent, flags: c_uint);
        fn cuEventRecord(event: CUevent, stream: CUstream);
        fn cuEventQuery(event: CUevent);
        fn cuEventSynchronize(event: CUevent);
        fn cuEventDestroy_v2(event: CUevent);

        fn cuMemPoolCreate(pool: *mut CUmemoryPool, properties: *const CUmemPoolProps);
        fn cuMemPoolSetAccess(pool: CUmemoryPool, access: *const CUmemAccessDesc, count: usize);
        fn cuMemPoolTrimTo(pool: CUmemoryPool, keep: usize);
        fn cuMemPoolDestroy(pool: CUmemoryPool);
        fn cuMemAllocFromPoolAsync(
            memory: *mut CUdeviceptr, bytes: usize, pool: CUmemoryPool, stream: CUstream,
        );
        fn cuMemFreeAsync(memory: CUdeviceptr, stream: CUstream);
        fn cuMemAlloc_v2(memory: *mut CUdeviceptr, bytes: usize);
        fn cuMemFree_v2(memory: CUdeviceptr);
        fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
        fn cuMemHostAlloc(memory: *mut *mut c_void, bytes: usize, flags: c_uint);
        fn cuMemFreeHost(memory: *mut c_void);
        fn cuIpcGetMemHandle(handle: *mut CUipcMemHandle, memory: CUdeviceptr);
        fn cuIpcOpenMemHandle_v2(memory: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint);
        fn cuIpcCloseMemHandle(memory: CUdeviceptr);
        fn cuIpcGetEventHandle(handle: *mut CUipcEventHandle, event: CUevent);
        fn cuIpcOpenEventHandle(event: *mut CUevent, handle: CUipcEventHandle);

        fn cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, n: usize, stream: CUstream);
        fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, n: usize, stream: CUstream);
        fn cuMemcpyDtoDAsync_v2(to: CUdeviceptr, from: CUdeviceptr, n: usize, stream: CUstream);
        fn cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, n: usize, stream: CUstream);
        fn cuMemcpy2DAsync_v2(copy: *const CUDA_MEMCPY2D, stream: CUstream);
        fn cuMemsetD8Async(to: CUdeviceptr, value: u8, count: usize, stream: CUstream);
        fn cuMemsetD16Async(to: CUdeviceptr, value: u16, count: usize, stream: CUstream);
        fn cuMemsetD32Async(to: CUdeviceptr, value: u32, count: usize, stream: CUstream);

        fn cuModuleLoadDataEx(
            module: *mut CUmodule, image: *const c_void,
            count: c_uint, options: *mut CUjit_option, values: *mut *mut c_void,
        );
        fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
        fn cuModuleGetGlobal_v2(
            memory: *mut CUdeviceptr, bytes: *mut usize, module: CUmodule, name: *const c_char,
        );
        fn cuModuleUnload(module: CUmodule);
        fn cuLinkCreate_v2(
            count: c_uint, options: *mut CUjit_option, values: *mut *mut c_void,
            linker: *mut CUlinkState,
        );
        fn cuLinkAddData_v2(
            linker: CUlinkState, kind: CUjitInputType, input: *mut c_void, bytes: usize,
            name: *const c_char, count: c_uint, options: *mut CUjit_option, values: *mut *mut c_void,
        );
        fn cuLinkComplete(linker: CUlinkState, cubin: *mut *mut c_void, bytes: *mut usize);
        fn cuLinkDestroy(linker: CUlinkState);
        fn cuFuncGetAttribute(value: *mut c_int, which: CUfunction_attribute, function: CUfunction);
        fn cuFuncSetAttribute(function: CUfunction, which: CUfunction_attribute, value: c_int);
        fn cuLaunchKernel(
            function: CUfunction,
            grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
            block_x: c_uint, block_y: c_uint, block_z: c_uint,
            shared_bytes: c_uint, stream: CUstream, args: *mut *mut c_void, extra: *mut *mut c_void,
        );
        fn cuLaunchKernelEx(
            config: *const CUlaunchConfig, function: CUfunction,
            args: *mut *mut c_void, extra: *mut *mut c_void,
        );
        fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
            blocks: *mut c_int, function: CUfunction, threads: c_int, shared_bytes: usize,
        );
        fn cuOccupancyMaxActiveClusters(
            clusters: *mut c_int, function: CUfunction, config: *const CUlaunchConfig,
        );
        fn cuOccupancyMaxPotentialClusterSize(
            blocks: *mut c_int, function: CUfunction, config: *const CUlaunchConfig,
        );
        fn cuTensorMapEncodeTiled(
            map: *mut CUtensorMap, element: CUtensorMapDataType, rank: u32, memory: *mut c_void,
            shape: *const u64, strides: *const u64, tile: *const u32, steps: *const u32,
            interleave: CUtensorMapInterleave, swizzle: CUtensorMapSwizzle,
            promotion: CUtensorMapL2promotion, fill: CUtensorMapFloatOOBfill,
        );

        fn cuGraphCreate(graph: *mut CUgraph, flags: c_uint);
        fn cuGraphAddKernelNode_v2(
            node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
            launch: *const CUDA_KERNEL_NODE_PARAMS,
        );
        fn cuGraphKernelNodeSetAttribute(
            node: CUgraphNode, which: CUkernelNodeAttrID, value: *const CUkernelNodeAttrValue,
        );
        fn cuGraphAddEventRecordNode(
            node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
            event: CUevent,
        );
        fn cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
        fn cuGraphKernelNodeSetParams_v2(node: CUgraphNode, launch: *const CUDA_KERNEL_NODE_PARAMS);
        fn cuGraphExecKernelNodeSetParams_v2(
            executable: CUgraphExec, node: CUgraphNode, launch: *const CUDA_KERNEL_NODE_PARAMS,
        );
        fn cuGraphAddMemcpyNode(
            node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
            copy: *const CUDA_MEMCPY3D, context: CUcontext,
        );
        fn cuGraphAddMemsetNode(
            node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
            fill: *const CUDA_MEMSET_NODE_PARAMS, context: CUcontext,
        );
        fn cuGraphExecMemcpyNodeSetParams(
            executable: CUgraphExec, node: CUgraphNode, copy: *const CUDA_MEMCPY3D, context: CUcontext,
        );
        fn cuGraphExecMemsetNodeSetParams(
            executable: CUgraphExec, node: CUgraphNode, fill: *const CUDA_MEMSET_NODE_PARAMS,
            context: CUcontext,
        );
        fn cuGraphAddChildGraphNode(
            node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
            child: CUgraph,
        );
        fn cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode);
        fn cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
        fn cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode);
        fn cuGraphGetNodes(graph: CUgraph, nodes: *mut CUgraphNode, count: *mut usize);
        fn cuGraphNodeGetType(node: CUgraphNode, kind: *mut CUgraphNodeType);
        fn cuGraphKernelNodeGetParams_v2(node: CUgraphNode, launch: *mut CUDA_KERNEL_NODE_PARAMS);
        fn cuGraphMemcpyNodeGetParams(node: CUgraphNode, copy: *mut CUDA_MEMCPY3D);
        fn cuGraphMemsetNodeGetParams(node: CUgraphNode, fill: *mut CUDA_MEMSET_NODE_PARAMS);
        fn cuGraphKernelNodeGetAttribute(
            node: CUgraphNode, which: CUkernelNodeAttrID, value: *mut CUkernelNodeAttrValue,
        );
        fn cuGraphExecUpdate_v2(
            executable: CUgraphExec, graph: CUgraph, findings: *mut CUgraphExecUpdateResultInfo,
        );
        fn cuGraphUpload(executable: CUgraphExec, stream: CUstream);
        fn cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
        fn cuGraphExecDestroy(executable: CUgraphExec);
        fn cuGraphDestroy(graph: CUgraph);
    }
    optional {
        // Every driver has one of these two, and no set of bindings is sure to have either.
        fn cuEventElapsedTime(millis: *mut f32, from: CUevent, to: CUevent);
        fn cuEventElapsedTime_v2(millis: *mut f32, from: CUevent, to: CUevent);
        fn cuFuncGetName(name: *mut *const c_char, function: CUfunction);
        fn cuFuncGetParamInfo(function: CUfunction, index: usize, at: *mut usize, size: *mut usize);
        fn cuGraphGetEdges_v2(
            graph: CUgraph, from: *mut CUgraphNode, to: *mut CUgraphNode, kinds: *mut u64,
            count: *mut usize,
        );
        fn cuGraphAddDependencies_v2(
            graph: CUgraph, from: *const CUgraphNode, to: *const CUgraphNode, kinds: *const [u8; 8],
            count: usize,
        );
        fn cuFuncLoad(function: CUfunction);
        fn cuModuleGetFunctionCount(count: *mut c_uint, module: CUmodule);
        fn cuModuleEnumerateFunctions(functions: *mut CUfunction, count: c_uint, module: CUmodule);
    }
}

impl Api {
    pub(crate) fn tells_parameters(&self) -> bool {
        self.cuFuncGetParamInfo.is_some()
    }

    /// From CUDA 12.3.
    pub(crate) fn has_programmatic_edges(&self) -> bool {
        self.cuGraphAddDependencies_v2.is_some()
    }
}
