//! A GPU and its primary context.

use std::io::{Error, Result};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUdevice_attribute, CUdevice_attribute::*};
use parking_lot::RwLock;

const OLDEST_DRIVER: i32 = 12_000;

pub struct Gpu {
    device: CUdevice,
    context: CUcontext,
    /// Host memory that has been pinned: where it starts, its length, and where the GPU sees it.
    pub(crate) pinned: RwLock<Vec<(usize, usize, u64)>>,
}

// SAFETY: the driver's calls are thread-safe, and a context may be current on several threads.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

#[derive(Debug, Clone)]
pub struct Facts {
    pub name: String,
    pub uuid: String,
    pub memory_bytes: u64,
    pub pci_address: String,
    pub numa_node: Option<u32>,
    /// The other visible GPUs whose memory it can reach.
    pub peer_uuids: Vec<String>,
    /// Such as 90.
    pub compute_capability: i32,
    /// What its memory's clock and width allow.
    pub memory_bytes_a_second: f64,
}

impl Gpu {
    /// How many are visible. There is at least one, or it is an error.
    pub fn count() -> Result<usize> {
        let (mut count, mut version) = (0, 0);
        // SAFETY: the library is known to load before any call, and the outputs are valid.
        unsafe {
            if !sys::is_culib_present() {
                return Err(Error::other("the NVIDIA driver (libcuda.so.1) is missing"));
            }
            driver!(cuDriverGetVersion(&mut version))?;
            if version < OLDEST_DRIVER {
                return Err(Error::other("the NVIDIA driver is older than CUDA 12"));
            }
            driver!(cuInit(0))?;
            driver!(cuDeviceGetCount(&mut count))?;
        }
        usize::try_from(count)
            .ok()
            .filter(|count| *count > 0)
            .ok_or(Error::other("no GPU is visible"))
    }

    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        Self::count()?;
        let (device, mut context) = (device(ordinal)?, std::ptr::null_mut());
        // SAFETY: the output is valid. The context is released on drop.
        unsafe { driver!(cuDevicePrimaryCtxRetain(&mut context, device))? };
        Ok(Arc::new(Self {
            device,
            context,
            pinned: RwLock::default(),
        }))
    }

    pub fn with_uuid(wanted: &str) -> Result<Arc<Self>> {
        let is_it = |ordinal: &usize| {
            device(*ordinal)
                .and_then(uuid)
                .is_ok_and(|uuid| uuid.ends_with(wanted))
        };
        Self::open(
            (0..Self::count()?)
                .find(is_it)
                .ok_or_else(|| Error::other(format!("GPU {wanted} is not visible")))?,
        )
    }

    pub(crate) fn bind(&self) -> Result<()> {
        // SAFETY: the context lives as long as `self`.
        unsafe { driver!(cuCtxSetCurrent(self.context)) }
    }

    /// Free and in all.
    pub fn memory_bytes(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        self.bind()?;
        // SAFETY: the outputs are valid.
        unsafe { driver!(cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok((free, total))
    }

    pub fn facts(&self) -> Result<Facts> {
        facts(self.device)
    }

    /// It makes no context, and so takes none of the GPU's memory.
    pub fn facts_of(ordinal: usize) -> Result<Facts> {
        Self::count()?;
        facts(device(ordinal)?)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: it was retained once, and everything made in the context holds an `Arc` of this.
        let _ = unsafe { driver!(cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}

fn device(ordinal: usize) -> Result<CUdevice> {
    let mut device = 0;
    // SAFETY: callers have initialised the driver, and the output is valid.
    unsafe { driver!(cuDeviceGet(&mut device, ordinal as i32))? };
    Ok(device)
}

fn attribute(device: CUdevice, attribute: CUdevice_attribute) -> Result<i32> {
    let mut value = 0;
    // SAFETY: the output is valid.
    unsafe { driver!(cuDeviceGetAttribute(&mut value, attribute, device))? };
    Ok(value)
}

/// As `nvidia-smi` writes it.
fn uuid(device: CUdevice) -> Result<String> {
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    // SAFETY: the output is valid.
    unsafe { driver!(cuDeviceGetUuid_v2(&mut uuid, device))? };
    let hex = format!(
        "{:032x}",
        u128::from_be_bytes(uuid.bytes.map(|byte| byte.to_ne_bytes()[0]))
    );
    Ok(format!(
        "GPU-{}-{}-{}-{}-{}",
        &hex[..8],
        &hex[8..12],
        &hex[12..16],
        &hex[16..20],
        &hex[20..]
    ))
}

fn facts(own: CUdevice) -> Result<Facts> {
    let (mut name, mut pci_address, mut memory_bytes) = ([0u8; 256], [0u8; 32], 0);
    // SAFETY: each buffer is as long as the driver is told.
    unsafe {
        driver!(cuDeviceGetName(
            name.as_mut_ptr().cast(),
            name.len() as i32,
            own
        ))?;
        driver!(cuDeviceGetPCIBusId(
            pci_address.as_mut_ptr().cast(),
            pci_address.len() as i32,
            own
        ))?;
        driver!(cuDeviceTotalMem_v2(&mut memory_bytes, own))?;
    }
    let text = |bytes: &[u8]| {
        String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default())
            .into_owned()
    };
    let pci_address = text(&pci_address).to_lowercase();
    let mut peer_uuids = Vec::new();
    for ordinal in 0..Gpu::count()? {
        let (other, mut is_reachable) = (device(ordinal)?, 0);
        if other != own {
            // SAFETY: the output is valid.
            unsafe { driver!(cuDeviceCanAccessPeer(&mut is_reachable, own, other))? };
        }
        if is_reachable == 1 {
            peer_uuids.push(uuid(other)?);
        }
    }
    let [major, minor, kilohertz, bits] = [
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
        CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
    ]
    .map(|wanted| attribute(own, wanted));
    let numa_node =
        std::fs::read_to_string(format!("/sys/bus/pci/devices/{pci_address}/numa_node")).ok();
    Ok(Facts {
        name: text(&name),
        uuid: uuid(own)?,
        memory_bytes: memory_bytes as u64,
        numa_node: numa_node.and_then(|node| node.trim().parse().ok()),
        pci_address,
        peer_uuids,
        compute_capability: major? * 10 + minor?,
        // Memory moves data on both edges of its clock.
        memory_bytes_a_second: 2.0 * f64::from(kilohertz?) * 1e3 * f64::from(bits?) / 8.0,
    })
}
