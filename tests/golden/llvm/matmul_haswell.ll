; matmul
target triple = "x86_64-unknown-linux-gnu"

define i32 @"tcdsl_kernel"(ptr %call) #0 {
entry:
  %field.1 = getelementptr ptr, ptr %call, i64 0
  %scratch.2 = load ptr, ptr %field.1
  %first.3 = getelementptr i8, ptr %scratch.2, i64 0
  %private = getelementptr [0 x i8], ptr %first.3, i64 0
  %t.4 = call i32 @tcdsl.C.1(ptr %call, ptr %private)
  ret i32 0
}

define internal i32 @tcdsl.C.1(ptr %call, ptr %private) #0 {
entry:
  %acc_1.2 = alloca <8 x float>
  %acc_2.3 = alloca <8 x float>
  %acc_3.4 = alloca <8 x float>
  %acc_4.5 = alloca <8 x float>
  %acc_5.6 = alloca <8 x float>
  %acc_6.7 = alloca <8 x float>
  %acc_7.8 = alloca <8 x float>
  %acc_8.9 = alloca <8 x float>
  %field.14 = getelementptr ptr, ptr %call, i64 4
  %A.15 = load ptr, ptr %field.14
  %field.19 = getelementptr ptr, ptr %call, i64 5
  %B.20 = load ptr, ptr %field.19
  %field.63 = getelementptr ptr, ptr %call, i64 6
  %C.64 = load ptr, ptr %field.63
  br label %n_0.1.loop
n_0.1.loop:
  %n_0.1 = phi i64 [ 0, %entry ], [ %n_0.1.next, %n_0.1.again ]
  store <8 x float> splat (float 0x0000000000000000), ptr %acc_1.2
  store <8 x float> splat (float 0x0000000000000000), ptr %acc_2.3
  store <8 x float> splat (float 0x0000000000000000), ptr %acc_3.4
  store <8 x float> splat (float 0x0000000000000000), ptr %acc_4.5
  store <8 x float> splat (float 0x0000000000000000), ptr %acc_5.6
  store <8 x float> splat (float 0x0000000000000000), ptr %acc_6.7
  store <8 x float> splat (float 0x0000000000000000), ptr %acc_7.8
  store <8 x float> splat (float 0x0000000000000000), ptr %acc_8.9
  %t_11.10 = mul i64 %n_0.1, 160
  br label %k_9.11.loop
k_9.11.loop:
  %k_9.11 = phi i64 [ 0, %n_0.1.loop ], [ %k_9.11.next, %k_9.11.again ]
  %t_10.12 = load <8 x float>, ptr %acc_1.2
  %t_12.13 = add i64 %t_11.10, %k_9.11
  %A_13.16 = getelementptr float, ptr %A.15, i64 %t_12.13
  %A_13.17 = load float, ptr %A_13.16, align 1
  %t_14.18 = mul i64 %k_9.11, 16
  %B_15.21 = getelementptr float, ptr %B.20, i64 %t_14.18
  %B_15.22 = load <8 x float>, ptr %B_15.21, align 1
  %t_16.23 = insertelement <8 x float> poison, float %A_13.17, i32 0
  %t_16.24 = shufflevector <8 x float> %t_16.23, <8 x float> poison, <8 x i32> zeroinitializer
  %t_17.25 = call <8 x float> @llvm.fma.v8f32(<8 x float> %t_16.24, <8 x float> %B_15.22, <8 x float> %t_10.12)
  %t_18.26 = load <8 x float>, ptr %acc_2.3
  %B_19.27 = getelementptr float, ptr %B_15.21, i64 8
  %B_19.28 = load <8 x float>, ptr %B_19.27, align 1
  %t_20.29 = call <8 x float> @llvm.fma.v8f32(<8 x float> %t_16.24, <8 x float> %B_19.28, <8 x float> %t_18.26)
  %t_21.30 = load <8 x float>, ptr %acc_3.4
  %A_22.31 = getelementptr float, ptr %A_13.16, i64 40
  %A_22.32 = load float, ptr %A_22.31, align 1
  %t_23.33 = insertelement <8 x float> poison, float %A_22.32, i32 0
  %t_23.34 = shufflevector <8 x float> %t_23.33, <8 x float> poison, <8 x i32> zeroinitializer
  %t_24.35 = call <8 x float> @llvm.fma.v8f32(<8 x float> %t_23.34, <8 x float> %B_15.22, <8 x float> %t_21.30)
  %t_25.36 = load <8 x float>, ptr %acc_4.5
  %t_26.37 = call <8 x float> @llvm.fma.v8f32(<8 x float> %t_23.34, <8 x float> %B_19.28, <8 x float> %t_25.36)
  %t_27.38 = load <8 x float>, ptr %acc_5.6
  %A_28.39 = getelementptr float, ptr %A_13.16, i64 80
  %A_28.40 = load float, ptr %A_28.39, align 1
  %t_29.41 = insertelement <8 x float> poison, float %A_28.40, i32 0
  %t_29.42 = shufflevector <8 x float> %t_29.41, <8 x float> poison, <8 x i32> zeroinitializer
  %t_30.43 = call <8 x float> @llvm.fma.v8f32(<8 x float> %t_29.42, <8 x float> %B_15.22, <8 x float> %t_27.38)
  %t_31.44 = load <8 x float>, ptr %acc_6.7
  %t_32.45 = call <8 x float> @llvm.fma.v8f32(<8 x float> %t_29.42, <8 x float> %B_19.28, <8 x float> %t_31.44)
  %t_33.46 = load <8 x float>, ptr %acc_7.8
  %A_34.47 = getelementptr float, ptr %A_13.16, i64 120
  %A_34.48 = load float, ptr %A_34.47, align 1
  %t_35.49 = insertelement <8 x float> poison, float %A_34.48, i32 0
  %t_35.50 = shufflevector <8 x float> %t_35.49, <8 x float> poison, <8 x i32> zeroinitializer
  %t_36.51 = call <8 x float> @llvm.fma.v8f32(<8 x float> %t_35.50, <8 x float> %B_15.22, <8 x float> %t_33.46)
  %t_37.52 = load <8 x float>, ptr %acc_8.9
  %t_38.53 = call <8 x float> @llvm.fma.v8f32(<8 x float> %t_35.50, <8 x float> %B_19.28, <8 x float> %t_37.52)
  store <8 x float> %t_17.25, ptr %acc_1.2
  store <8 x float> %t_20.29, ptr %acc_2.3
  store <8 x float> %t_24.35, ptr %acc_3.4
  store <8 x float> %t_26.37, ptr %acc_4.5
  store <8 x float> %t_30.43, ptr %acc_5.6
  store <8 x float> %t_32.45, ptr %acc_6.7
  store <8 x float> %t_36.51, ptr %acc_7.8
  store <8 x float> %t_38.53, ptr %acc_8.9
  br label %k_9.11.again
k_9.11.again:
  %k_9.11.next = add nsw i64 %k_9.11, 1
  %k_9.11.more = icmp slt i64 %k_9.11.next, 40
  br i1 %k_9.11.more, label %k_9.11.loop, label %k_9.11.done
k_9.11.done:
  %t_39.54 = load <8 x float>, ptr %acc_1.2
  %t_40.55 = load <8 x float>, ptr %acc_2.3
  %t_41.56 = load <8 x float>, ptr %acc_3.4
  %t_42.57 = load <8 x float>, ptr %acc_4.5
  %t_43.58 = load <8 x float>, ptr %acc_5.6
  %t_44.59 = load <8 x float>, ptr %acc_6.7
  %t_45.60 = load <8 x float>, ptr %acc_7.8
  %t_46.61 = load <8 x float>, ptr %acc_8.9
  %t_47.62 = mul i64 %n_0.1, 64
  %t.65 = getelementptr float, ptr %C.64, i64 %t_47.62
  store <8 x float> %t_39.54, ptr %t.65, align 1
  %t.66 = getelementptr float, ptr %t.65, i64 8
  store <8 x float> %t_40.55, ptr %t.66, align 1
  %t.67 = getelementptr float, ptr %t.65, i64 16
  store <8 x float> %t_41.56, ptr %t.67, align 1
  %t.68 = getelementptr float, ptr %t.65, i64 24
  store <8 x float> %t_42.57, ptr %t.68, align 1
  %t.69 = getelementptr float, ptr %t.65, i64 32
  store <8 x float> %t_43.58, ptr %t.69, align 1
  %t.70 = getelementptr float, ptr %t.65, i64 40
  store <8 x float> %t_44.59, ptr %t.70, align 1
  %t.71 = getelementptr float, ptr %t.65, i64 48
  store <8 x float> %t_45.60, ptr %t.71, align 1
  %t.72 = getelementptr float, ptr %t.65, i64 56
  store <8 x float> %t_46.61, ptr %t.72, align 1
  br label %n_0.1.again
n_0.1.again:
  %n_0.1.next = add nsw i64 %n_0.1, 1
  %n_0.1.more = icmp slt i64 %n_0.1.next, 3
  br i1 %n_0.1.more, label %n_0.1.loop, label %n_0.1.done
n_0.1.done:
  ret i32 0
}

declare <8 x float> @llvm.fma.v8f32(<8 x float>, <8 x float>, <8 x float>)

attributes #0 = { noinline nounwind "target-cpu"="haswell" "target-features"="" "min-legal-vector-width"="256" "prefer-vector-width"="256" }
