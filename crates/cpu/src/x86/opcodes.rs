//! The full-width vector instructions in use, each in its AVX2 and its AVX-512 encoding.

use iced_x86::Code;

use crate::Isa;

/// An instruction in both encodings. One that an instruction set lacks is `INVALID` there.
#[derive(Clone, Copy)]
pub struct Opcode(Code, Code);

impl Opcode {
    pub fn on(self, isa: Isa) -> Code {
        if isa == Isa::Avx512 { self.1 } else { self.0 }
    }
}

macro_rules! opcodes {
    ($($name:ident = $avx2:ident, $avx512:ident;)*) => {
        $(pub const $name: Opcode = Opcode(Code::$avx2, Code::$avx512);)*
    };
}

opcodes! {
    ADDPS = VEX_Vaddps_ymm_ymm_ymmm256, EVEX_Vaddps_zmm_k1z_zmm_zmmm512b32_er;
    ADDPD = VEX_Vaddpd_ymm_ymm_ymmm256, EVEX_Vaddpd_zmm_k1z_zmm_zmmm512b64_er;
    SUBPS = VEX_Vsubps_ymm_ymm_ymmm256, EVEX_Vsubps_zmm_k1z_zmm_zmmm512b32_er;
    SUBPD = VEX_Vsubpd_ymm_ymm_ymmm256, EVEX_Vsubpd_zmm_k1z_zmm_zmmm512b64_er;
    MULPS = VEX_Vmulps_ymm_ymm_ymmm256, EVEX_Vmulps_zmm_k1z_zmm_zmmm512b32_er;
    MULPD = VEX_Vmulpd_ymm_ymm_ymmm256, EVEX_Vmulpd_zmm_k1z_zmm_zmmm512b64_er;
    DIVPS = VEX_Vdivps_ymm_ymm_ymmm256, EVEX_Vdivps_zmm_k1z_zmm_zmmm512b32_er;
    DIVPD = VEX_Vdivpd_ymm_ymm_ymmm256, EVEX_Vdivpd_zmm_k1z_zmm_zmmm512b64_er;
    MINPS = VEX_Vminps_ymm_ymm_ymmm256, EVEX_Vminps_zmm_k1z_zmm_zmmm512b32_sae;
    MINPD = VEX_Vminpd_ymm_ymm_ymmm256, EVEX_Vminpd_zmm_k1z_zmm_zmmm512b64_sae;
    MAXPS = VEX_Vmaxps_ymm_ymm_ymmm256, EVEX_Vmaxps_zmm_k1z_zmm_zmmm512b32_sae;
    MAXPD = VEX_Vmaxpd_ymm_ymm_ymmm256, EVEX_Vmaxpd_zmm_k1z_zmm_zmmm512b64_sae;
    SQRTPS = VEX_Vsqrtps_ymm_ymmm256, EVEX_Vsqrtps_zmm_k1z_zmmm512b32_er;
    SQRTPD = VEX_Vsqrtpd_ymm_ymmm256, EVEX_Vsqrtpd_zmm_k1z_zmmm512b64_er;
    FMADD213PS = VEX_Vfmadd213ps_ymm_ymm_ymmm256, EVEX_Vfmadd213ps_zmm_k1z_zmm_zmmm512b32_er;
    FMADD213PD = VEX_Vfmadd213pd_ymm_ymm_ymmm256, EVEX_Vfmadd213pd_zmm_k1z_zmm_zmmm512b64_er;
    FMADD231PS = VEX_Vfmadd231ps_ymm_ymm_ymmm256, EVEX_Vfmadd231ps_zmm_k1z_zmm_zmmm512b32_er;
    FMADD231PD = VEX_Vfmadd231pd_ymm_ymm_ymmm256, EVEX_Vfmadd231pd_zmm_k1z_zmm_zmmm512b64_er;
    FMSUB213PS = VEX_Vfmsub213ps_ymm_ymm_ymmm256, EVEX_Vfmsub213ps_zmm_k1z_zmm_zmmm512b32_er;
    FMSUB213PD = VEX_Vfmsub213pd_ymm_ymm_ymmm256, EVEX_Vfmsub213pd_zmm_k1z_zmm_zmmm512b64_er;
    FMSUB231PS = VEX_Vfmsub231ps_ymm_ymm_ymmm256, EVEX_Vfmsub231ps_zmm_k1z_zmm_zmmm512b32_er;
    FMSUB231PD = VEX_Vfmsub231pd_ymm_ymm_ymmm256, EVEX_Vfmsub231pd_zmm_k1z_zmm_zmmm512b64_er;
    FNMADD213PS = VEX_Vfnmadd213ps_ymm_ymm_ymmm256, EVEX_Vfnmadd213ps_zmm_k1z_zmm_zmmm512b32_er;
    FNMADD213PD = VEX_Vfnmadd213pd_ymm_ymm_ymmm256, EVEX_Vfnmadd213pd_zmm_k1z_zmm_zmmm512b64_er;
    FNMADD231PS = VEX_Vfnmadd231ps_ymm_ymm_ymmm256, EVEX_Vfnmadd231ps_zmm_k1z_zmm_zmmm512b32_er;
    FNMADD231PD = VEX_Vfnmadd231pd_ymm_ymm_ymmm256, EVEX_Vfnmadd231pd_zmm_k1z_zmm_zmmm512b64_er;
    CMPPS = VEX_Vcmpps_ymm_ymm_ymmm256_imm8, EVEX_Vcmpps_kr_k1_zmm_zmmm512b32_imm8_sae;
    CMPPD = VEX_Vcmppd_ymm_ymm_ymmm256_imm8, EVEX_Vcmppd_kr_k1_zmm_zmmm512b64_imm8_sae;
    ROUNDPS = VEX_Vroundps_ymm_ymmm256_imm8, EVEX_Vrndscaleps_zmm_k1z_zmmm512b32_imm8_sae;
    ROUNDPD = VEX_Vroundpd_ymm_ymmm256_imm8, EVEX_Vrndscalepd_zmm_k1z_zmmm512b64_imm8_sae;
    PADDD = VEX_Vpaddd_ymm_ymm_ymmm256, EVEX_Vpaddd_zmm_k1z_zmm_zmmm512b32;
    PADDQ = VEX_Vpaddq_ymm_ymm_ymmm256, EVEX_Vpaddq_zmm_k1z_zmm_zmmm512b64;
    PSUBD = VEX_Vpsubd_ymm_ymm_ymmm256, EVEX_Vpsubd_zmm_k1z_zmm_zmmm512b32;
    PSUBQ = VEX_Vpsubq_ymm_ymm_ymmm256, EVEX_Vpsubq_zmm_k1z_zmm_zmmm512b64;
    PMULLD = VEX_Vpmulld_ymm_ymm_ymmm256, EVEX_Vpmulld_zmm_k1z_zmm_zmmm512b32;
    PMULLQ = INVALID, EVEX_Vpmullq_zmm_k1z_zmm_zmmm512b64;
    PMINSD = VEX_Vpminsd_ymm_ymm_ymmm256, EVEX_Vpminsd_zmm_k1z_zmm_zmmm512b32;
    PMINSQ = INVALID, EVEX_Vpminsq_zmm_k1z_zmm_zmmm512b64;
    PMAXSD = VEX_Vpmaxsd_ymm_ymm_ymmm256, EVEX_Vpmaxsd_zmm_k1z_zmm_zmmm512b32;
    PMAXSQ = INVALID, EVEX_Vpmaxsq_zmm_k1z_zmm_zmmm512b64;
    PMINUD = VEX_Vpminud_ymm_ymm_ymmm256, EVEX_Vpminud_zmm_k1z_zmm_zmmm512b32;
    PMINUQ = INVALID, EVEX_Vpminuq_zmm_k1z_zmm_zmmm512b64;
    PMAXUD = VEX_Vpmaxud_ymm_ymm_ymmm256, EVEX_Vpmaxud_zmm_k1z_zmm_zmmm512b32;
    PMAXUQ = INVALID, EVEX_Vpmaxuq_zmm_k1z_zmm_zmmm512b64;
    PMINSW = VEX_Vpminsw_ymm_ymm_ymmm256, EVEX_Vpminsw_zmm_k1z_zmm_zmmm512;
    PMAXSW = VEX_Vpmaxsw_ymm_ymm_ymmm256, EVEX_Vpmaxsw_zmm_k1z_zmm_zmmm512;
    PMINUW = VEX_Vpminuw_ymm_ymm_ymmm256, EVEX_Vpminuw_zmm_k1z_zmm_zmmm512;
    PMAXUW = VEX_Vpmaxuw_ymm_ymm_ymmm256, EVEX_Vpmaxuw_zmm_k1z_zmm_zmmm512;
    PABSD = VEX_Vpabsd_ymm_ymmm256, EVEX_Vpabsd_zmm_k1z_zmmm512b32;
    PABSQ = INVALID, EVEX_Vpabsq_zmm_k1z_zmmm512b64;
    PSLLVD = VEX_Vpsllvd_ymm_ymm_ymmm256, EVEX_Vpsllvd_zmm_k1z_zmm_zmmm512b32;
    PSLLVQ = VEX_Vpsllvq_ymm_ymm_ymmm256, EVEX_Vpsllvq_zmm_k1z_zmm_zmmm512b64;
    PSRLVD = VEX_Vpsrlvd_ymm_ymm_ymmm256, EVEX_Vpsrlvd_zmm_k1z_zmm_zmmm512b32;
    PSRLVQ = VEX_Vpsrlvq_ymm_ymm_ymmm256, EVEX_Vpsrlvq_zmm_k1z_zmm_zmmm512b64;
    PSRAVD = VEX_Vpsravd_ymm_ymm_ymmm256, EVEX_Vpsravd_zmm_k1z_zmm_zmmm512b32;
    PSRAVQ = INVALID, EVEX_Vpsravq_zmm_k1z_zmm_zmmm512b64;
    PCMPEQD = VEX_Vpcmpeqd_ymm_ymm_ymmm256, EVEX_Vpcmpeqd_kr_k1_zmm_zmmm512b32;
    PCMPEQQ = VEX_Vpcmpeqq_ymm_ymm_ymmm256, EVEX_Vpcmpeqq_kr_k1_zmm_zmmm512b64;
    PCMPGTD = VEX_Vpcmpgtd_ymm_ymm_ymmm256, EVEX_Vpcmpgtd_kr_k1_zmm_zmmm512b32;
    PCMPGTQ = VEX_Vpcmpgtq_ymm_ymm_ymmm256, EVEX_Vpcmpgtq_kr_k1_zmm_zmmm512b64;
    PCMPD = INVALID, EVEX_Vpcmpd_kr_k1_zmm_zmmm512b32_imm8;
    PCMPQ = INVALID, EVEX_Vpcmpq_kr_k1_zmm_zmmm512b64_imm8;
    PBLENDMD = INVALID, EVEX_Vpblendmd_zmm_k1z_zmm_zmmm512b32;
    PBLENDMQ = INVALID, EVEX_Vpblendmq_zmm_k1z_zmm_zmmm512b64;
    BLENDVPS = VEX_Vblendvps_ymm_ymm_ymmm256_ymm, INVALID;
    CVTDQ2PS = VEX_Vcvtdq2ps_ymm_ymmm256, EVEX_Vcvtdq2ps_zmm_k1z_zmmm512b32_er;
    CVTTPS2DQ = VEX_Vcvttps2dq_ymm_ymmm256, EVEX_Vcvttps2dq_zmm_k1z_zmmm512b32_sae;
    CVTPS2PD = VEX_Vcvtps2pd_ymm_xmmm128, EVEX_Vcvtps2pd_zmm_k1z_ymmm256b32_sae;
    CVTPD2PS = VEX_Vcvtpd2ps_xmm_ymmm256, EVEX_Vcvtpd2ps_ymm_k1z_zmmm512b64_er;
    CVTDQ2PD = VEX_Vcvtdq2pd_ymm_xmmm128, EVEX_Vcvtdq2pd_zmm_k1z_ymmm256b32_er;
    CVTTPD2DQ = VEX_Vcvttpd2dq_xmm_ymmm256, EVEX_Vcvttpd2dq_ymm_k1z_zmmm512b64_sae;
    CVTQQ2PD = INVALID, EVEX_Vcvtqq2pd_zmm_k1z_zmmm512b64_er;
    CVTTPD2QQ = INVALID, EVEX_Vcvttpd2qq_zmm_k1z_zmmm512b64_sae;
    CVTQQ2PS = INVALID, EVEX_Vcvtqq2ps_ymm_k1z_zmmm512b64_er;
    CVTTPS2QQ = INVALID, EVEX_Vcvttps2qq_zmm_k1z_ymmm256b32_sae;
    CVTPH2PS = VEX_Vcvtph2ps_ymm_xmmm128, EVEX_Vcvtph2ps_zmm_k1z_ymmm256_sae;
    CVTPS2PH = VEX_Vcvtps2ph_xmmm128_ymm_imm8, EVEX_Vcvtps2ph_ymmm256_k1z_zmm_imm8_sae;
    PMOVZXBD = VEX_Vpmovzxbd_ymm_xmmm64, EVEX_Vpmovzxbd_zmm_k1z_xmmm128;
    PMOVSXBD = VEX_Vpmovsxbd_ymm_xmmm64, EVEX_Vpmovsxbd_zmm_k1z_xmmm128;
    PMOVZXWD = VEX_Vpmovzxwd_ymm_xmmm128, EVEX_Vpmovzxwd_zmm_k1z_ymmm256;
    PMOVSXWD = VEX_Vpmovsxwd_ymm_xmmm128, EVEX_Vpmovsxwd_zmm_k1z_ymmm256;
    PMOVSXDQ = VEX_Vpmovsxdq_ymm_xmmm128, EVEX_Vpmovsxdq_zmm_k1z_ymmm256;
    PMOVDB = INVALID, EVEX_Vpmovdb_xmmm128_k1z_zmm;
    PMOVDW = INVALID, EVEX_Vpmovdw_ymmm256_k1z_zmm;
    PACKUSDW = VEX_Vpackusdw_ymm_ymm_ymmm256, INVALID;
    PACKUSWB = VEX_Vpackuswb_ymm_ymm_ymmm256, INVALID;
    BROADCAST128 = VEX_Vbroadcasti128_ymm_m128, INVALID;
    PBROADCASTB = VEX_Vpbroadcastb_ymm_xmmm8, EVEX_Vpbroadcastb_zmm_k1z_xmmm8;
    PBROADCASTW = VEX_Vpbroadcastw_ymm_xmmm16, EVEX_Vpbroadcastw_zmm_k1z_xmmm16;
    PBROADCASTD = VEX_Vpbroadcastd_ymm_xmmm32, EVEX_Vpbroadcastd_zmm_k1z_xmmm32;
    PBROADCASTQ = VEX_Vpbroadcastq_ymm_xmmm64, EVEX_Vpbroadcastq_zmm_k1z_xmmm64;
    PERMD = VEX_Vpermd_ymm_ymm_ymmm256, EVEX_Vpermd_zmm_k1z_zmm_zmmm512b32;
    PERMT2D = INVALID, EVEX_Vpermt2d_zmm_k1z_zmm_zmmm512b32;
    PERM2F128 = VEX_Vperm2f128_ymm_ymm_ymmm256_imm8, INVALID;
    SHUFPS = VEX_Vshufps_ymm_ymm_ymmm256_imm8, EVEX_Vshufps_zmm_k1z_zmm_zmmm512b32_imm8;
    PSHUFB = VEX_Vpshufb_ymm_ymm_ymmm256, EVEX_Vpshufb_zmm_k1z_zmm_zmmm512;
    PUNPCKLDQ = VEX_Vpunpckldq_ymm_ymm_ymmm256, EVEX_Vpunpckldq_zmm_k1z_zmm_zmmm512b32;
    PUNPCKHDQ = VEX_Vpunpckhdq_ymm_ymm_ymmm256, EVEX_Vpunpckhdq_zmm_k1z_zmm_zmmm512b32;
    PUNPCKLQDQ = VEX_Vpunpcklqdq_ymm_ymm_ymmm256, EVEX_Vpunpcklqdq_zmm_k1z_zmm_zmmm512b64;
    PUNPCKHQDQ = VEX_Vpunpckhqdq_ymm_ymm_ymmm256, EVEX_Vpunpckhqdq_zmm_k1z_zmm_zmmm512b64;
    PSLLD = VEX_Vpslld_ymm_ymm_imm8, EVEX_Vpslld_zmm_k1z_zmmm512b32_imm8;
    PSLLQ = VEX_Vpsllq_ymm_ymm_imm8, EVEX_Vpsllq_zmm_k1z_zmmm512b64_imm8;
    PSRLD = VEX_Vpsrld_ymm_ymm_imm8, EVEX_Vpsrld_zmm_k1z_zmmm512b32_imm8;
    PSRLQ = VEX_Vpsrlq_ymm_ymm_imm8, EVEX_Vpsrlq_zmm_k1z_zmmm512b64_imm8;
    PSRAD = VEX_Vpsrad_ymm_ymm_imm8, EVEX_Vpsrad_zmm_k1z_zmmm512b32_imm8;
    PSRAQ = INVALID, EVEX_Vpsraq_zmm_k1z_zmmm512b64_imm8;
    PERMQ = VEX_Vpermq_ymm_ymmm256_imm8, EVEX_Vpermq_zmm_k1z_zmmm512b64_imm8;
    PAND = VEX_Vpand_ymm_ymm_ymmm256, EVEX_Vpandd_zmm_k1z_zmm_zmmm512b32;
    POR = VEX_Vpor_ymm_ymm_ymmm256, EVEX_Vpord_zmm_k1z_zmm_zmmm512b32;
    PXOR = VEX_Vpxor_ymm_ymm_ymmm256, EVEX_Vpxord_zmm_k1z_zmm_zmmm512b32;
    PTERNLOG = INVALID, EVEX_Vpternlogd_zmm_k1z_zmm_zmmm512b32_imm8;
    EXTRACT = VEX_Vextracti128_xmmm128_ymm_imm8, EVEX_Vextracti64x4_ymmm256_k1z_zmm_imm8;
    INSERT = VEX_Vinserti128_ymm_ymm_xmmm128_imm8, EVEX_Vinserti64x4_zmm_k1z_zmm_ymmm256_imm8;
    LOAD = VEX_Vmovups_ymm_ymmm256, EVEX_Vmovups_zmm_k1z_zmmm512;
    STORE = VEX_Vmovups_ymmm256_ymm, EVEX_Vmovups_zmmm512_k1z_zmm;
}

/// An FMA on `F32` and on `F64`: the form that overwrites a factor, and the one that overwrites `c`.
pub type Fma = [(Opcode, Opcode); 2];
/// `a * b + c`, `a * b - c` and `c - a * b`.
pub const FMADD: Fma = [(FMADD213PS, FMADD231PS), (FMADD213PD, FMADD231PD)];
pub const FMSUB: Fma = [(FMSUB213PS, FMSUB231PS), (FMSUB213PD, FMSUB231PD)];
pub const FNMADD: Fma = [(FNMADD213PS, FNMADD231PS), (FNMADD213PD, FNMADD231PD)];

/// Each store of 16 bytes or more, and its form that passes the cache by. That must be aligned.
pub const STREAMING: [(Code, Code); 5] = [
    (Code::VEX_Vmovups_xmmm128_xmm, Code::VEX_Vmovntps_m128_xmm),
    (Code::VEX_Vmovups_ymmm256_ymm, Code::VEX_Vmovntps_m256_ymm),
    (Code::EVEX_Vmovups_xmmm128_k1z_xmm, Code::EVEX_Vmovntps_m128_xmm),
    (Code::EVEX_Vmovups_ymmm256_k1z_ymm, Code::EVEX_Vmovntps_m256_ymm),
    (Code::EVEX_Vmovups_zmmm512_k1z_zmm, Code::EVEX_Vmovntps_m512_zmm),
];
